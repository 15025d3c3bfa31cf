-- One shard's claims. A claim's id is "<name> <CRC32 of the key, in hex> <key>".
-- KEYS[1]  claims     hash: id -> "<version> <claimed at> <expires at, or 0> <run, or 0> <job id>", times in µs
-- KEYS[2]  index      sorted set, by member: every id
-- KEYS[3]  expiries   sorted set: the id of a claim that has a ttl and no run -> when it lapses, in µs

local claims_key, index_key, expiries_key = KEYS[1], KEYS[2], KEYS[3]

local function read_claim(id)
  local text = redis.call("HGET", claims_key, id)
  if not text then
    return nil
  end
  local version, claimed_at, expires_at, run, job_id = string.match(text, "^(%d+) (%d+) (%d+) (%d+) (.+)$")
  if not version then
    error({ err = "ERR the stored claim is damaged" })
  end
  return {
    text = text,
    version = tonumber(version),
    claimed_at = tonumber(claimed_at),
    expires_at = tonumber(expires_at),
    run = tonumber(run),
    job_id = job_id,
  }
end

local function drop_claim(id)
  redis.call("HDEL", claims_key, id)
  redis.call("ZREM", index_key, id)
  redis.call("ZREM", expiries_key, id)
end

-- Each call drops more than it can add, so lapsed claims need no sweeper.
local function drop_some_lapsed()
  for _, id in ipairs(redis.call("ZRANGE", expiries_key, 0, digits(now), "BYSCORE", "LIMIT", 0, 20)) do
    drop_claim(id)
  end
end
