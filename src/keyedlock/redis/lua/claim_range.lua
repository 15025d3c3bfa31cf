-- Read the claims in a range of ids. It writes nothing.
-- KEYS[1…2]  see claim_records.lua
-- ARGV[1]    first: a bound as ZRANGE BYLEX takes it
-- ARGV[2]    last: likewise
-- ARGV[3]    limit, at most a few hundred
-- Returns    [now in µs, id, claim, id, claim, …]. A claim that is missing is "".
-- include: clock

local claims_key, index_key, first, last, limit = KEYS[1], KEYS[2], ARGV[1], ARGV[2], ARGV[3]

local reply = { digits(now) }
for _, id in ipairs(redis.call("ZRANGE", index_key, first, last, "BYLEX", "LIMIT", 0, limit)) do
  reply[#reply + 1] = id
  reply[#reply + 1] = redis.call("HGET", claims_key, id) or ""
end
return reply
