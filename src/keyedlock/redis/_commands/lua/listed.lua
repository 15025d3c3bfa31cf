-- Read the next page of some of a queue's lists, merged. It changes nothing.
-- KEYS[1]  order    sorted set: see records.lua
-- ARGV[1]  lists    their letters
-- ARGV[2]  after    "<since> <id>" of the last page's end, or ""
-- ARGV[3]  count
-- Returns  JSON: [the newest `since` in those lists, [up to `count` of "<since> <id>" from each list]]

local order_key, lists, after, count = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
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
