-- A shard's records and its ordered index, read once and written in bulk, as each `redis.call` is costly.

-- `unpack` fails near 8,000 values. The step is even, so that pairs stay together.
local function call_in_parts(command, key, values)
  for first = 1, #values, 2000 do
    redis.call(command, key, unpack(values, first, math.min(first + 1999, #values)))
  end
end

-- Field -> its record as Redis has it, and as this batch has written it.
local stored, written = {}, {}

local function remember(fields, packed)
  for i = 1, #fields do
    stored[fields[i]] = packed[i] or false
  end
end

local function prefetch(fields)
  remember(fields, redis.call("HMGET", state_key, unpack(fields)))
end

-- Returns false for a record that does not exist.
-- Records are unpacked on first read, so that a damaged one fails only the operations that need it.
local function read(field)
  if written[field] ~= nil then
    return written[field]
  elseif stored[field] == nil then
    prefetch({ field })
  end
  local record = stored[field]
  if type(record) == "string" then
    record = cmsgpack.unpack(record) or false
    if type(record) == "table" then
      stored[field] = record
    end
  end
  return record
end

-- Writing false deletes the record. A table is packed at the end, so later changes to it count too.
local function write(field, record)
  written[field] = record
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
  local kept, deleted, k, d = {}, {}, 0, 0
  for field, record in pairs(written) do
    if record then
      kept[k + 1], kept[k + 2], k = field, cmsgpack.pack(record), k + 2
    else
      deleted[d + 1], d = field, d + 1
    end
  end
  call_in_parts("HSET", state_key, kept)
  call_in_parts("HDEL", state_key, deleted)
end

-- What a shard keeps about itself: its counters, when it next needs a sweep, and when it may expire.

remember(wanted, is_intact and packed or {})
local shard = read("shard") or { serial = 0, sweep_at = 0, expires = 0 }

-- Twelve digits that no other key, waiter or window in this shard has, and that sort by age.
local function next_serial()
  shard.serial = shard.serial + 1
  return string.format("%012x", shard.serial)
end

local last_token

local function latest_token()
  return last_token or tonumber(redis.call("HGET", kept_key, "token")) or 0
end

-- Following the clock keeps tokens rising even across a restart that lost the counter.
local function next_token()
  last_token = math.max(latest_token() + 1, now)
  return last_token
end

local needed_until, has_new_key = 0, false

local function keep_until(moment)
  if moment > needed_until then
    needed_until = moment
  end
end

-- Has the sweep visit `member` of the sorted set `key` at `moment`.
local function schedule(key, member, moment)
  moment = math.ceil(moment)
  redis.call("ZADD", key, digits(moment), member)
  shard.sweep_at = math.min(shard.sweep_at, moment)
  has_new_key = has_new_key or (key == idle_key and redis.call("PTTL", key) == -1)
end

-- In a migrating slot, Redis aborts a script that touches a key which it has just emptied. So `idle` gets a member that
-- is never due. The caller's session keeps the other keys from emptying.
local function anchor_idle()
  has_new_key = redis.call("ZADD", idle_key, digits(NEVER), "anchor") == 1 or has_new_key
end

local function expire_shard(moment)
  for _, key in ipairs({ state_key, order_key, leases_key, idle_key }) do
    redis.call("PEXPIREAT", key, digits(moment / 1000))
  end
end

-- Removes the shard's expiry, because a `volatile-*` policy evicts only keys that have one.
-- Returns whether the shard now has none. It may keep an earlier expiry if this user may not run PERSIST.
local function remove_expiry()
  if may_run("PERSIST", state_key) then
    for _, key in ipairs({ state_key, order_key, leases_key, idle_key }) do
      redis.call("PERSIST", key)
    end
  end
  return redis.call("PTTL", state_key) == -1
end

-- The expiry is set `slack` later than needed. Most batches then need not extend it, and the bounded sweep can empty
-- the shard before Redis has to expire it all at once.
local function save_shard(slack)
  if last_token then
    redis.call("HSET", kept_key, "token", digits(last_token))
  end
  local runs_out = needed_until + slack / 2 > shard.expires
  if runs_out then
    shard.expires = needed_until + slack
  end
  write("shard", shard)
  flush_index()
  flush_records()
  local is_lasting = shard.is_lasting and (ttl == -1 or remove_expiry())
  if (runs_out or has_new_key) and not is_lasting then
    expire_shard(shard.expires)
  end
end
