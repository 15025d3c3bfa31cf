-- Apply a list of operations to one command queue. One that fails does not stop the rest.
-- Safe to resend: each operation in command_operations.lua says why.
-- KEYS[1]  index    sorted set: the shard's queues -> when to forget each in ms, or inf while it has a backlog
-- KEYS[2]  pending  set: the ids of the queue's unfinished commands
-- KEYS[3…] records, streams and schedules, which operations refer to by their position in KEYS
-- ARGV[1]  JSON: [queue name, channel, ms until a taken command is offered again, whether to check rights]
-- ARGV[2]  JSON: operations, each [name, when it was first sent in ms or 0, positions in KEYS, arguments]
-- Returns  JSON: [now in ms, [ok, answer or error], …]. Once the answers are long it stops, and the caller
--          sends the remaining operations again.
-- Publishes JSON: {"ready": {type: delay in ms}, "ended": [id]}, where either may be missing.
-- include: clock

local index_key, pending_key = KEYS[1], KEYS[2]
local queue, channel, offer_again, checks_rights = unpack(cjson.decode(ARGV[1]))
local now_ms = math.floor(now / 1000)
local LONG_REPLY = 1048576

-- A script that fails half-way is not rolled back, so a client's first call makes sure that it cannot.
if checks_rights then
  local needed = { { "PUBLISH", channel, "m" }, { "SUBSCRIBE", channel } }
  for line in string.gmatch(
    "DEL,EXISTS,PERSIST,PEXPIREAT 0,HMGET f,HSET f v,HDEL f,SADD m,SREM m,SCARD,SISMEMBER m,"
      .. "XADD * f v,XDEL 0,XLEN,XRANGE - +,ZADD 0 m,ZREM m,ZRANGE 0 0",
    "[^,]+"
  ) do
    local command = {}
    for word in string.gmatch(line, "%S+") do
      command[#command + 1] = word
    end
    table.insert(command, 2, pending_key)
    needed[#needed + 1] = command
  end
  for _, command in ipairs(needed) do
    if not redis.acl_check_cmd(unpack(command)) then
      return redis.error_reply("NOPERM this user may not run " .. command[1] .. " on " .. command[2])
    end
  end
end

local news, has_grown, kept_until = {}, false, nil

local function announce_ready(kind, delay)
  news.ready = news.ready or {}
  news.ready[kind] = math.min(delay, news.ready[kind] or delay)
end

local function text_of(problem)
  return type(problem) == "table" and problem.err or tostring(problem)
end

-- include: command_records, command_take, command_operations

-- The index expires with the last record of its last queue, so that nobody has to come back and clean up.
local function update_index()
  if redis.call("EXISTS", pending_key) == 1 then
    if has_grown and redis.call("ZADD", index_key, "CH", "inf", queue) == 1 then
      redis.call("PERSIST", index_key)
    end
    return
  end
  redis.call("ZADD", index_key, digits(kept_until), queue)
  local forgotten = redis.call("ZRANGE", index_key, "-inf", digits(now_ms), "BYSCORE", "LIMIT", 0, 100)
  if #forgotten > 0 then
    redis.call("ZREM", index_key, unpack(forgotten))
  end
  local last = redis.call("ZRANGE", index_key, -1, -1, "WITHSCORES")[2]
  if last ~= "inf" then
    redis.call("PEXPIREAT", index_key, digits(tonumber(last)))
  end
end

local reply, length = { digits(now_ms) }, 0
for _, operation in ipairs(cjson.decode(ARGV[2])) do
  local name, sent_at, keys, arguments = unpack(operation)
  for i, position in ipairs(keys) do
    keys[i] = KEYS[position]
  end
  local ok, answer = pcall(operations[name], keys, sent_at, unpack(arguments))
  reply[#reply + 1] = cjson.encode({ ok, not ok and text_of(answer) or answer or false })
  length = length + #reply[#reply]
  if length > LONG_REPLY then
    break
  end
end
-- Both are only aids, so neither may turn work that is done into an error.
if has_grown or kept_until then
  pcall(update_index)
end
if next(news) then
  redis.pcall("PUBLISH", channel, cjson.encode(news))
end
return "[" .. table.concat(reply, ",") .. "]"
