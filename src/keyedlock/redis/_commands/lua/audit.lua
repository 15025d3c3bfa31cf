-- Finding the places of commands that a process of the first release has ended, so that their keys go on.
-- It knows nothing of places, and shows only by taking the command out of `pending`.
-- This also finds the commands whose place cannot be read, for the caller to `mend`.

local AUDIT_INTERVAL = math.min(1000, offer_again / 2)

-- Checks a page of the places now and then. While there are more places than pending commands, it goes on to the
-- last without a pause. Says whether the caller should come back at once, and adds ids to `unplaced`.
local function audit(unplaced)
  open_places()
  local last, cursor, audit_at = unpack(redis.call("HMGET", places_key, ":last", ":cursor", ":audit_at"))
  local wait = (tonumber(audit_at) or 0) - now_ms
  if not last or (wait > 0 and wait <= AUDIT_INTERVAL) then
    return false
  end
  local backlog = redis.call("SCARD", pending_key)
  local from = cursor and string.sub(cursor, 1, 2) == "u " and "(" .. cursor or "[u "
  local members = redis.call("ZRANGE", order_key, from, "(u!", "BYLEX", "LIMIT", 0, PAGE)
  for _, member in ipairs(members) do
    local id = string.match(member, "%S*$")
    if redis.call("SISMEMBER", pending_key, id) == 0 then
      vacate_if_left_behind(id)
      has_changed_places = redis.call("ZREM", order_key, member) == 1 or has_changed_places
    elseif not read_place(id) then
      unplaced[#unplaced + 1] = id
    end
  end
  visited = visited + #members
  local is_behind = forget_expired(PAGE) or (#members == PAGE and totals.count > backlog)
  redis.call(
    "HSET", places_key, ":cursor", members[PAGE] or "", ":audit_at", digits(is_behind and 0 or now_ms + AUDIT_INTERVAL)
  )
  return is_behind
end
