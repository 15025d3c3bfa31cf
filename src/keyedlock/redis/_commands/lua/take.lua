-- The `take` operation, and the audit of places that each `take` advances by a page.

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
  remove_place_if_stale(id)
  has_changed_places = redis.call("ZREM", order_key, member) == 1 or has_changed_places
  return true
end

-- Version 0.1 left the place of a command that it ended, which holds up its key. Each replica goes through the
-- list once. Returns the cursor of the next page, or false.
local function remove_stale_places(cursor)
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

-- Handing out the commands that have been due longest, of the types that one replica knows.
-- A command moves from its stream to its schedule, which offers it again and again until it has ended. So a
-- reply that is lost, or a replica that dies, only delays it. The offer of a key's head is renewed likewise.

local function is_id(text)
  return text and #text <= 2400 and string.find(text, "^[%w%%._~-]+$")
end

-- Reads both keys first, so that a type with a key of the wrong kind adds nothing to `found`.
local function gather(found, kind, stream, schedule, limit)
  local entries = redis.call("XRANGE", stream, "-", "+", "COUNT", limit)
  local scheduled = redis.call("ZRANGE", schedule, 0, limit - 1, "WITHSCORES")
  for _, entry in ipairs(entries) do
    local due = math.min(tonumber(string.match(entry[1], "%d+")), now_ms)
    local id = entry[2][1] == "id" and entry[2][2]
    found[#found + 1] = { due = due, rank = #found, kind = kind, id = id, entry_id = entry[1] }
  end
  for i = 1, #scheduled, 2 do
    found[#found + 1] = { due = tonumber(scheduled[i + 1]), rank = #found, kind = kind, id = scheduled[i] }
  end
end

local function gather_heads(found, kind, name, limit)
  for _, member in ipairs(members_under("d " .. name, limit)) do
    local due, id = string.match(member, "^d %S+ (%d+) %d+ (%S+) ")
    found[#found + 1] = { due = tonumber(due) or 0, rank = #found, kind = kind, id = id, offer = member }
  end
end

-- Returns the head's key, or nil if the offer matches no place, in which case it is removed.
local function renew_offer(id, member)
  local place = id and read_place(id)
  if place and place.due and offer_member(id, place) == member then
    offer(id, place, now_ms + offer_again)
    return place.key
  end
  redis.call("ZREM", order_key, member)
  offer_head(string.match(member, "%S*$"))
end

local function is_older(a, b)
  return a.due < b.due or (a.due == b.due and a.rank < b.rank)
end

-- Tells the idle replicas when more is due, and which of them is the leader; see notifications.py.
local function announce_left(names, more_in, leader)
  notification.left = notification.left or {}
  for _, name in ipairs(names) do
    notification.left[name] = { more_in, leader }
  end
end

-- `keys` is a stream and a schedule for each type in `names`. Returns the deliveries, each [number of the type, id]
-- and the key if there is one; the ms until more is due, or false; a line about each piece of damage; the
-- ids to `mend`; and the next `cleanup_cursor`.
local function take(keys, _, limit, names, leader, is_candidate, cleanup_cursor)
  local found, deliveries, damage, taken_entries, unreadable, more_in = {}, {}, {}, {}, {}, false
  local unplaced = {}
  local has_places, is_behind = pcall(function()
    open_places()
    cleanup_cursor = cleanup_cursor and remove_stale_places(cleanup_cursor)
    return audit(unplaced) or cleanup_cursor
  end)
  if not has_places then
    damage[#damage + 1] = "could not read the order of the commands: " .. text_of(is_behind)
  end
  for kind = 1, #keys / 2 do
    local ok, problem = pcall(gather, found, kind, keys[2 * kind - 1], keys[2 * kind], limit + 1)
    if not ok then
      damage[#damage + 1] = "could not read " .. keys[2 * kind - 1] .. " or its schedule: " .. text_of(problem)
    end
    if has_places then
      gather_heads(found, kind, names[kind], limit + 1)
    end
  end
  table.sort(found, is_older)
  for i, each in ipairs(found) do
    if i > limit or each.due > now_ms then
      -- A later time need not be reported, because every replica polls before then.
      more_in = each.due - now_ms <= offer_again and math.max(0, each.due - now_ms)
      break
    end
    local stream, schedule = keys[2 * each.kind - 1], keys[2 * each.kind]
    if each.offer then
      local key = renew_offer(each.id, each.offer)
      if key then
        deliveries[#deliveries + 1] = { each.kind, each.id, key }
      else
        damage[#damage + 1] = "dropped an offer from " .. order_key .. " that names no command"
      end
    elseif is_id(each.id) then
      redis.call("ZADD", schedule, digits(now_ms + offer_again), each.id)
      deliveries[#deliveries + 1] = { each.kind, each.id }
    elseif each.entry_id then
      damage[#damage + 1] = "dropped entry " .. each.entry_id .. " of " .. stream .. ", which names no command"
    else
      unreadable[schedule] = unreadable[schedule] or {}
      table.insert(unreadable[schedule], each.id)
      damage[#damage + 1] = "dropped a member of " .. schedule .. " that names no command"
    end
    if each.entry_id then
      taken_entries[stream] = taken_entries[stream] or {}
      table.insert(taken_entries[stream], each.entry_id)
    end
  end
  for stream, entry_ids in pairs(taken_entries) do
    remove_entries(stream, entry_ids)
  end
  for schedule, members in pairs(unreadable) do
    may_have_emptied = redis.call("ZREM", schedule, unpack(members)) > 0 or may_have_emptied
  end
  if deliveries[1] or is_candidate then
    announce_left(names, more_in, #deliveries < limit and leader or "")
  end
  return { deliveries, has_places and is_behind and 0 or more_in, damage, unplaced, cleanup_cursor }
end
