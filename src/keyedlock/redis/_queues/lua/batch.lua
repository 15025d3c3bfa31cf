-- Apply one session's numbered batch of operations to one shard, and renew that session's lease.
-- Idempotent: the same number gets the same notices back, and only renews the lease.
-- KEYS[1]  state    hash of MessagePack records: the shard, keys, tickets, sessions, their pending notices and answers
-- KEYS[2]  order    sorted set, by member: waiters, holders, each session's tickets, window logs
-- KEYS[3]  leases   sorted set: session id -> when to check its lease, in µs
-- KEYS[4]  idle     sorted set: an idle key or a finished window log -> when to drop it, in µs
-- KEYS[5]  kept     hash that never expires: the last fencing token, persistent reservoirs, and a recovery
-- ARGV[1]  JSON: [session id, batch number from 1, deadline in µs, lease in µs, how many of its tickets are
--          not granted yet, whether Redis may evict keys, operations, owner, channel, the server's time in µs when
--          the sender first heard from it or 0]. The last three come with batch 1 only. The operations are one flat
--          array, with four values for each, as an array for each is slow to decode.
-- ARGV[2…] JSON terms, which operations refer to by their position in ARGV. Live terms are referred to as
--          [position, when they were answered in µs on the sender's clock, how many µs ago that was, and the
--          server's time by which the batch was sent or false].
-- Returns  "<outcome> <now in µs> <when to send the next batch at the latest, or 0> <notices>", where outcome is
--          "ok"    applied, now or before
--          "late"  nothing was done: it is past its deadline
--          "gone"  not applied: the session has expired, or Redis has lost some of its batches
-- A script that fails half-way is not rolled back. So whatever reads another's records runs under `pcall`, and
-- what it cannot understand is passed over, and left for a version that can.
-- include: clock

local state_key, order_key, leases_key, idle_key, kept_key = unpack(KEYS)
local me, number, deadline, lease, waiting, evicts, batch, owner, channel, first_contact = unpack(cjson.decode(ARGV[1]))

local NO_DEADLINE = "9999999999999999"
local NEVER = 2 ^ 53

local wanted = { "shard", "s" .. me, "m" .. me }
for i = 1, #batch, 4 do
  local kind, id, key = batch[i], batch[i + 1], batch[i + 2]
  wanted[#wanted + 1] = "k" .. key
  if kind == "leave" then
    wanted[#wanted + 1] = "t" .. me .. ":" .. id
  end
end
local packed = redis.call("HMGET", state_key, unpack(wanted))
-- Redis evicts one key at a time. A shard that lacks one would wedge its queues, so the rest count as lost too.
local ttl = redis.call("PTTL", order_key)
local is_intact = packed[1] and ttl ~= -2 and redis.call("PTTL", leases_key) ~= -2

do
  -- include: shortcut
end

local UNREADABLE = "what Redis has stored for it is damaged, or is of a later version"

local function text_at(reference)
  return ARGV[type(reference) == "table" and reference[1] or reference]
end

-- Terms are decoded once for the whole batch.
local parsed_terms = {}

local function terms_of(text)
  local terms = parsed_terms[text]
  if not terms then
    terms = cjson.decode(text)
    for _, quota in ipairs(terms.quotas or {}) do
      table.insert(terms.rates, quota.position, quota)
    end
    parsed_terms[text] = terms
  end
  return terms
end

-- include: may_run, shard, notices

local session = read("s" .. me)

-- Defining every function on every call would take a third of a small batch's time, so rare ones are defined on first
-- use.
local function lazily(load)
  local loaded
  return function()
    loaded = loaded or load()
    return loaded
  end
end

local recovery = lazily(function()
  -- include: recovery
end)
local is_recovering

-- include: keys, queue

local sweeper = lazily(function()
  -- include: sweep
end)

-- include: operations

-- Opens a session on its first batch. Returns the text of an error if it cannot.
local function open_session()
  -- include: rights

  local function find_problem()
    for i, key in ipairs(KEYS) do
      local found = redis.call("TYPE", key).ok
      if found ~= "none" and found ~= ((i == 1 or i == 5) and "hash" or "zset") then
        return "WRONGTYPE " .. key .. " holds something that keyedlock did not put there"
      end
    end
    return missing_right(state_key, "HGET f,HSET f v,HDEL f,ZADD 0 m,ZREM m,ZRANGE 0 0,PTTL,PEXPIREAT 0")
      or missing_right(channel, "PUBLISH m,SUBSCRIBE")
  end

  local problem = find_problem()
  if problem then
    return problem
  end
  if not is_intact then
    expire_shard(0)
  end
  session, has_new_key = { owner = owner, channel = channel, check_at = 0 }, true
  shard.is_lasting = nil
  anchor_idle()
  if not redis.call("HGET", kept_key, "token") then
    redis.call("HSET", kept_key, "token", "0") -- Keeps `kept` from emptying, as the anchor does for `idle`.
  end
  index["s" .. me] = true -- Keeps the index from emptying, which would take its expiry with it.
  -- A session with a longer lease would recheck too late to notice this one's death, so tell it when to.
  for _, other in ipairs(redis.call("ZRANGE", leases_key, "(" .. digits(now + lease), "+inf", "BYSCORE", "LIMIT", 0, 500)) do
    notify(other, ',["look","",' .. digits(now + lease) .. "]")
  end
end

local function reply(outcome, text)
  local recheck_at = "0"
  if outcome == "ok" and waiting > 0 then
    -- A session with waiters rechecks when the first other lease expires, so a dead holder is noticed without polling.
    local first = redis.call("ZRANGE", leases_key, "(0", "+inf", "BYSCORE", "LIMIT", 0, 2, "WITHSCORES")
    recheck_at = notice_time(tonumber(first[1] == me and first[4] or first[1] ~= me and first[2] or nil))
  end
  return string.format("%s %d %s ", outcome, now, recheck_at) .. text
end

local is_repeat = session and number == session.batch
local next_number = (session and session.batch or 0) + 1
if number > next_number and now <= deadline then
  recovery().note_loss()
  if is_intact then
    write("shard", shard)
    flush_records()
  end
  return reply("gone", "")
elseif (session and not is_alive(me)) or not (is_repeat or number == next_number) then
  return reply("gone", "")
elseif now > deadline then
  return reply("late", "")
elseif not session then
  local problem = open_session()
  if problem then
    return redis.error_reply(problem)
  end
end

session.batch, session.expires = number, now + lease
write("s" .. me, session)
keep_until(session.expires)
-- The score in `leases` may lag behind the record, because the sweep checks the record. That saves most batches a
-- write.
if session.check_at < session.expires - lease / 6 then
  session.check_at = session.expires
  schedule(leases_key, me, session.expires)
end
if is_repeat then
  save_shard(lease)
  return reply("ok", read("a" .. me) or "")
end

local pending = read("m" .. me)
if pending then
  notify(me, pending)
  write("m" .. me, false)
end
if now >= math.min(shard.watch_at or 0, session.watch_at or 0) then
  is_recovering = recovery().watch()
end
if evicts and not shard.is_lasting then
  shard.is_lasting = true
  if is_intact and ttl >= 0 and not may_run("PERSIST", state_key) then
    notify(me, ',["evictable",""]')
  end
end
if shard.sweep_at <= now then
  sweeper()(#batch / 4)
end
for i = 1, #batch, 4 do
  local kind, id, key, detail = batch[i], batch[i + 1], batch[i + 2], batch[i + 3]
  local ok, problem
  if operations[kind] then
    ok, problem = pcall(operations[kind], id, key, detail)
  else
    ok, problem = pcall(other_operations()[kind], id, key, unpack(detail))
  end
  if not ok then
    notify(me, ',["refused","' .. id .. '",' .. cjson.encode(problem == FULL and FULL.text or UNREADABLE) .. "]")
  end
end

local answer = table.concat(notices[me])
write("a" .. me, answer)
save_keys()
publish_notices()
save_shard(lease)
return reply("ok", answer)
