-- A shard's records and its ordered index, read once and written in bulk, as each `redis.call` is costly.
-- Needs `state_key` and `order_key`.

-- `unpack` fails near 8,000 values. The step is even, so that pairs stay together.
local function call_in_parts(command, key, values)
  for first = 1, #values, 2000 do
    redis.call(command, key, unpack(values, first, math.min(first + 1999, #values)))
  end
end

local records, changed = {}, {}

-- Records are unpacked on first read, so that a damaged one fails only the operations that need it.
local unread = {}

local function remember(fields, packed)
  for i = 1, #fields do
    unread[fields[i]] = packed[i] or false
  end
end

local function prefetch(fields)
  remember(fields, redis.call("HMGET", state_key, unpack(fields)))
end

-- Returns false for a record that does not exist.
local function read(field)
  if records[field] == nil then
    if unread[field] == nil then
      prefetch({ field })
    end
    records[field] = unread[field] and cmsgpack.unpack(unread[field]) or false
  end
  return records[field]
end

-- Writing false deletes the record. A table is packed at the end, so later changes to it count too.
local function write(field, record)
  records[field], changed[field] = record, true
end

-- Member -> whether it is to be in the index.
local index = {}

local function flush_index()
  local added, removed, a, r = {}, {}, 0, 0
  for member, present in pairs(index) do
    if present then
      added[a + 1], added[a + 2], a = "0", member, a + 2
    else
      removed[r + 1], r = member, r + 1
    end
  end
  call_in_parts("ZADD", order_key, added)
  call_in_parts("ZREM", order_key, removed)
  index = {}
end

-- Up to `limit` members that start with `prefix`, in order, and past `after` if that is given.
local function members(prefix, limit, after)
  if next(index) then
    flush_index()
  end
  return redis.call("ZRANGE", order_key, after and "(" .. after or "[" .. prefix, "(" .. prefix .. "~", "BYLEX", "LIMIT", 0, limit)
end

local function last_member(prefix)
  flush_index()
  return redis.call("ZRANGE", order_key, "(" .. prefix .. "~", "[" .. prefix, "BYLEX", "REV", "LIMIT", 0, 1)[1]
end

local function flush_records()
  local written, deleted, w, d = {}, {}, 0, 0
  for field in pairs(changed) do
    local record = records[field]
    if record then
      written[w + 1], written[w + 2], w = field, cmsgpack.pack(record), w + 2
    else
      deleted[d + 1], d = field, d + 1
    end
  end
  call_in_parts("HSET", state_key, written)
  call_in_parts("HDEL", state_key, deleted)
end
