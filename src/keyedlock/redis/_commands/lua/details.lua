-- Read commands' records. It changes nothing, and needs only the inspector's rights.
-- KEYS[1]  places   hash: see records.lua
-- KEYS[2]  order    sorted set: likewise
-- KEYS[3…] records
-- ARGV[1]  type     to match, or ""
-- ARGV[2]  key      to match, or ""
-- ARGV[3]  state    to match, or ""
-- Returns  JSON: [now in microseconds, and for each record its fields or false]. It stops once the answers are long.
-- include: clock

local places_key, order_key, kind, key, state = KEYS[1], KEYS[2], ARGV[1], ARGV[2], ARGV[3]
local LONG_REPLY = 1048576

local function read(record_key)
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

local reply, length = { digits(now) }, 0
for i = 3, #KEYS do
  reply[#reply + 1] = cjson.encode(read(KEYS[i]))
  length = length + #reply[#reply]
  if length > LONG_REPLY then
    break
  end
end
return "[" .. table.concat(reply, ",") .. "]"
