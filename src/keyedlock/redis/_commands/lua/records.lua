-- Reading a command's record, and ending the command. `keys` is always its record, and then its stream and
-- schedule unless the command has a key.

local FIELDS = {
  "state", "type", "entry", "retention", "attempt", "crashes", "token", "turn", "check_at", "key", "since", "failures",
}
local NUMBERS = { "retention", "attempt", "crashes", "token", "check_at" }
local HAS_ENDED = { queued = false, running = false, succeeded = true, failed = true, cancelled = true }

local function failure(error_type, message)
  return cjson.encode({ type = error_type, message = message })
end

local UNREADABLE = failure("DamagedCommand", "its record is missing or cannot be read")

-- Returns the record, or nil and whether something else is in its place.
local function read_record(key)
  local values = redis.pcall("HMGET", key, unpack(FIELDS))
  local record = {}
  for i, field in ipairs(FIELDS) do
    record[field] = values[i]
  end
  record.has_ended = HAS_ENDED[record.state]
  local is_sound = record.has_ended ~= nil and record.type
  for _, field in ipairs(record.has_ended and {} or NUMBERS) do
    local text = record[field]
    is_sound = is_sound and is_number(text)
    record[field] = is_sound and tonumber(text)
  end
  if is_sound then
    record.failures = is_number(record.failures) and tonumber(record.failures) or 0
    return record
  end
  return nil, redis.call("EXISTS", key) == 1
end

local function remove_entries(stream, entry_ids)
  may_have_emptied = true
  redis.call("XDEL", stream, unpack(entry_ids))
  if redis.call("XLEN", stream) == 0 then
    redis.call("DEL", stream) -- Redis keeps an empty stream for ever.
  end
end

-- A stream that was deleted can give out the same entry id again, so look at whose the entry is.
local function leave_stream(stream, id, entry_id)
  local entry = entry_id and redis.pcall("XRANGE", stream, entry_id, entry_id)[1]
  if entry and entry[2][2] == id then
    remove_entries(stream, { entry_id })
  end
end

-- Version 0.1 stored no `since`, but the id of a stream's entry starts with the time.
local function since_of_entry(entry_id)
  local since = (string.match(entry_id or "", "^%d+") or "") .. "000"
  return is_since(since) and since or next_since()
end

local function end_command(keys, id, record, state, outcome)
  check_type(pending_key, "set")
  local place = read_place(id)
  may_have_emptied = true
  if keys[3] and redis.call("ZREM", keys[3], id) == 0 then
    leave_stream(keys[2], id, record.entry)
  end
  redis.call("SREM", pending_key, id)
  redis.call("HSET", keys[1], "state", state, "outcome", outcome)
  -- The others keep their parameters, so that they can be queued again.
  redis.call("HDEL", keys[1], "handle", "entry", "turn", state == "succeeded" and "params" or "turn")
  local expires = now_ms + record.retention
  local since = place and place.since or (is_since(record.since) and record.since) or since_of_entry(record.entry)
  if since ~= record.since then
    redis.call("HSET", keys[1], "since", since)
  end
  list_as_ended(id, since, state, expires)
  if place then
    vacate(id, place)
  end
  redis.call("PEXPIREAT", keys[1], digits(expires))
  kept_until = math.max(kept_until or 0, expires)
  announce_ended(id)
end

local function is_record_of(record, kind, key)
  return record and record.type == kind and record.key == key
end

local function is_replaced(id, record)
  local place = record.key and not record.has_ended and read_place(id)
  return place and place.replaced
end
