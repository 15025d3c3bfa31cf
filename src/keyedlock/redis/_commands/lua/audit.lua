-- Checking the places of the unfinished commands, a page at a time.

local AUDIT_INTERVAL = math.min(1000, offer_again / 2)

local function unfinished_after(cursor)
  local from = cursor and string.sub(cursor, 1, 2) == "u " and "(" .. cursor or "[u "
  local members = redis.call("ZRANGE", order_key, from, "(u!", "BYLEX", "LIMIT", 0, PAGE)
  visited = visited + #members
  return members
end

-- Takes a member off the list of the unfinished if its command has ended, and says whether it did.
local function unlist_if_ended(member, id)
  if redis.call("SISMEMBER", pending_key, id) == 1 then
    return false
  end
  vacate_if_left_behind(id)
  has_changed_places = redis.call("ZREM", order_key, member) == 1 or has_changed_places
  return true
end

-- Version 0.1 left the place of a command that it ended, which holds up its key. Each replica goes through the
-- list once. Returns the cursor of the next page, or false.
local function heal(cursor)
  local members = unfinished_after(cursor)
  for _, member in ipairs(members) do
    unlist_if_ended(member, string.match(member, "%S*$"))
  end
  return members[PAGE] or false
end

-- Checks a page now and then, and adds to `unplaced` the ids whose place cannot be read, for the caller to `mend`.
-- Says whether the caller should come back at once.
local function audit(unplaced)
  local last, cursor, audit_at = unpack(redis.call("HMGET", places_key, ":last", ":cursor", ":audit_at"))
  local wait = (tonumber(audit_at) or 0) - now_ms
  if not last or (wait > 0 and wait <= AUDIT_INTERVAL) then
    return false
  end
  local members = unfinished_after(cursor)
  for _, member in ipairs(members) do
    local id = string.match(member, "%S*$")
    if not read_place(id) and not unlist_if_ended(member, id) then
      unplaced[#unplaced + 1] = id
    end
  end
  local is_behind = forget_expired(PAGE)
  redis.call(
    "HSET", places_key, ":cursor", members[PAGE] or "", ":audit_at", digits(is_behind and 0 or now_ms + AUDIT_INTERVAL)
  )
  return is_behind
end
