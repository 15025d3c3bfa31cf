-- Read a page of the unfinished commands that version 0.1 enqueued, which are in no list. It changes nothing.
-- KEYS[1]  pending  set: the ids of all unfinished commands
-- KEYS[2]  places   hash: see records.lua
-- ARGV[1]  cursor   SSCAN's
-- ARGV[2]  count
-- Returns  JSON: [the next cursor, [id]]
-- include: may_run

local pending_key, places_key, cursor, count = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
local backlog = redis.call("SCARD", pending_key)
local surplus = backlog - (tonumber(redis.call("HGET", places_key, ":count")) or 0)
local may_scan = may_run("SSCAN", pending_key, "0")
if surplus > 0 and not may_scan then
  return redis.error_reply("NOPERM this user may not run SSCAN on " .. pending_key)
end
-- Places that version 0.1 left behind can hide a surplus, so a small backlog is always scanned.
if not may_scan or (cursor == "0" and surplus == 0 and backlog > count) then
  return '["0",[]]'
end
local page, ids = redis.call("SSCAN", pending_key, cursor, "COUNT", count), {}
for _, id in ipairs(page[2]) do
  if not redis.call("HGET", places_key, id) then
    ids[#ids + 1] = id
  end
end
return cjson.encode({ page[1], ids })
