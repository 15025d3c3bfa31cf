-- Read a shard's command queues. It changes nothing, and needs only the inspector's rights.
-- KEYS     as each reading says. commands.lua and records.lua say what they hold.
-- ARGV[1]  the name of a reading
-- ARGV[2…] its arguments
-- Returns  JSON
-- include: clock, may_run

local LONG_REPLY = 1048576
local readings = {}

-- Takes the shard's index, and returns a page of its queues' names.
function readings.queues(offset, count)
  return cjson.encode(redis.call("ZRANGE", KEYS[1], digits(now / 1000), "+inf", "BYSCORE", "LIMIT", offset, count))
end

-- Takes `pending`, and returns the number of unfinished commands.
function readings.backlog()
  return digits(redis.call("SCARD", KEYS[1]))
end

-- Takes `order`, the letters of some of its lists, and the "<since> <id>" that ended the last page, or "".
-- Returns [the newest `since` in those lists, [up to `count` of "<since> <id>" from each list]].
function readings.listed(lists, after, count)
  local order_key = KEYS[1]
  local newest, entries = "", {}
  for list in string.gmatch(lists, ".") do
    local from, to = "(" .. list .. " " .. after, "(" .. list .. "!"
    for _, member in ipairs(redis.call("ZRANGE", order_key, from, to, "BYLEX", "LIMIT", 0, count)) do
      entries[#entries + 1] = string.sub(member, 3)
    end
    local last = redis.call("ZRANGE", order_key, to, from, "BYLEX", "REV", "LIMIT", 0, 1)[1]
    local since = string.sub(last or "", 3, 18)
    newest = since > newest and since or newest
  end
  return cjson.encode({ newest, entries })
end

-- Takes `pending`, `places` and SSCAN's cursor. Returns [the next cursor, [id]] for a page of the unfinished commands
-- that version 0.1 enqueued, which are in no list.
function readings.unlisted(cursor, count)
  local pending_key, places_key = KEYS[1], KEYS[2]
  local backlog = redis.call("SCARD", pending_key)
  local surplus = backlog - (tonumber(redis.call("HGET", places_key, ":count")) or 0)
  local may_scan = may_run("SSCAN", pending_key, "0")
  if surplus > 0 and not may_scan then
    return redis.error_reply("NOPERM this user may not run SSCAN on " .. pending_key)
  end
  -- Places that version 0.1 left behind can hide a surplus, so a small backlog is always scanned.
  if not may_scan or (cursor == "0" and surplus == 0 and backlog > tonumber(count)) then
    return '["0",[]]'
  end
  local page, ids = redis.call("SSCAN", pending_key, cursor, "COUNT", count), {}
  for _, id in ipairs(page[2]) do
    if not redis.call("HGET", places_key, id) then
      ids[#ids + 1] = id
    end
  end
  return cjson.encode({ page[1], ids })
end

local function read_record(record_key, places_key, order_key, kind, key, state)
  local record = { state = redis.pcall("HGET", record_key, "state") }
  if type(record.state) == "table" then
    return { state = "damaged" }
  end
  for _, field in ipairs({ "type", "key" }) do
    record[field] = redis.call("HGET", record_key, field)
  end
  if not (record.state or record.type) or (kind ~= "" and record.type ~= kind) or (key ~= "" and record.key ~= key) then
    return false
  end
  local is_replaced = false
  if record.key and record.state == "queued" then
    local place = redis.call("HGET", places_key, string.match(record_key, "[^:]*$"))
    is_replaced = string.find(place or "", '"replaced":true', 1, true)
    record.state = is_replaced and "cancelled" or "queued"
  end
  if state ~= "" and state ~= "failed" and record.state ~= state then
    return false -- The client reports damaged records as failed, so it applies that filter itself.
  end
  for _, field in ipairs({ "attempt", "since", "check_at" }) do
    record[field] = redis.call("HGET", record_key, field)
  end
  record.params = not is_replaced and redis.call("HGET", record_key, "params")
  if record.key and record.state == "queued" then
    local line = "k " .. record.key
    local head = redis.call("ZRANGE", order_key, "[" .. line .. " ", "(" .. line .. "!", "BYLEX", "LIMIT", 0, 1)[1]
    record.head = head and string.match(head, "%S*$")
  end
  record.entry = not record.since and redis.call("HGET", record_key, "entry")
  record.outcome = record.state ~= "succeeded" and redis.call("HGET", record_key, "outcome")
  return record
end

-- Takes `places`, `order` and some records, and the type, the key and the state to match, each of which may be "".
-- Returns [now in µs, and for each record its fields or false]. It stops once the answers are long.
function readings.details(kind, key, state)
  local reply, length = { digits(now) }, 0
  for i = 3, #KEYS do
    reply[#reply + 1] = cjson.encode(read_record(KEYS[i], KEYS[1], KEYS[2], kind, key, state))
    length = length + #reply[#reply]
    if length > LONG_REPLY then
      break
    end
  end
  return "[" .. table.concat(reply, ",") .. "]"
end

return readings[ARGV[1]](unpack(ARGV, 2))
