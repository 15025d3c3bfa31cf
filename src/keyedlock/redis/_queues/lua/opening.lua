-- Opening a session with its first batch. Returns what stands in the way, if anything.

-- include: rights

local function find_obstacle()
  for i, key in ipairs(KEYS) do
    local found = redis.call("TYPE", key).ok
    if found ~= "none" and found ~= ((i == 1 or i == 5) and "hash" or "zset") then
      return "WRONGTYPE " .. key .. " holds something that keyedlock did not put there"
    end
  end
  return missing_right(state_key, "HGET f,HSET f v,HDEL f,ZADD 0 m,ZREM m,ZRANGE 0 0,PTTL,PEXPIREAT 0")
    or missing_right(channel, "PUBLISH m,SUBSCRIBE")
end

local obstacle = find_obstacle()
if obstacle then
  return obstacle
end
if not is_whole then
  expire_shard(0)
end
session, has_new_key = { owner = owner, channel = channel, check_at = 0 }, true
shard.is_lasting = evicts or nil
if evicts and is_whole and ttl >= 0 and not redis.acl_check_cmd("PERSIST", state_key) then
  notify(me, ',["evictable",""]') -- The first notice of the reply, which is where the caller looks for it.
end
anchor_idle()
if not redis.call("HGET", kept_key, "token") then
  redis.call("HSET", kept_key, "token", "0") -- Keeps `kept` from emptying, as the anchor does for `idle`.
end
index["s" .. me] = true -- Keeps the index from emptying, which would take its expiry with it.
-- Sessions with longer leases would not look in time to notice this one's death.
for _, other in ipairs(redis.call("ZRANGE", leases_key, "(" .. digits(now + lease), "+inf", "BYSCORE", "LIMIT", 0, 500)) do
  notify(other, ',["look","",' .. digits(now + lease) .. "]")
end
