-- The operations that put a command in the queue.

local function refuse_if_memory_is_full()
  if is_full then
    error({ err = "OOM it has reached maxmemory, so it takes no new commands" })
  end
end

local function has_room(max_pending, leaving)
  local backlog = redis.call("SCARD", pending_key)
  open_places()
  return not max_pending or backlog - totals.replaced - leaving < max_pending
end

-- Writes all of a record but what is given to a command once.
local function put_in_queue(keys, kind, id, key, retention, delay, ...)
  local at = delay > 0 and now_ms + 1 + delay or 0 -- `now_ms` is rounded down.
  if not key then
    check_type(keys[2], "stream")
    check_type(keys[3], "zset")
  end
  vacate_if_left_behind(id)
  local fields = { "state", "queued", "crashes", "0", "check_at", digits(at), ... }
  local function set(field, value)
    fields[#fields + 1] = field
    fields[#fields + 1] = value
  end
  if key then
    set("key", key)
  elseif at > 0 then
    redis.call("ZADD", keys[3], digits(at), id)
    announce_ready(kind, at - now_ms)
  else
    set("entry", redis.call("XADD", keys[2], "*", "id", id))
    announce_ready(kind, 0)
  end
  set("since", occupy(id, kind, key, retention, at))
  redis.call("HSET", keys[1], unpack(fields))
  redis.call("SADD", pending_key, id)
  has_grown = true
end

-- From here on these commands count as cancelled. Their records are not among this call's keys, so the caller
-- cancels them next. Should it die first, they are offered, and `begin` does so.
local function take_out_of_line(members)
  local ids = {}
  for _, member in ipairs(members) do
    local id = string.match(member, "%S*$")
    local place = read_place(id)
    redis.call("ZREM", order_key, member)
    if place and place.key and unstarted_member(id, place) == member then
      leave_line(id, place)
      place.replaced = true
      offer(id, place, now_ms + offer_again)
      totals.replaced, has_changed_places = totals.replaced + 1, true
      announce_ended(id)
      ids[#ids + 1] = id
    end
  end
  visited = visited + #members
  return ids
end

-- Returns the verdict, and the ids that it has replaced. After "again" there are more to replace, and at least one
-- is left. A resend finds its own nonce. After `retention` it might not, as the command could have run and been
-- forgotten, so it is turned away as "late".
function operations.add(keys, sent_at, kind, id, key, params, nonce, retention, max_pending, delay, replaces)
  if redis.call("EXISTS", keys[1]) == 1 then
    return { redis.pcall("HMGET", keys[1], "nonce")[1] == nonce and "accepted" or "duplicate" }
  elseif now_ms >= sent_at + retention then
    return { "late" }
  end
  refuse_if_memory_is_full()
  local unstarted = replaces and members_under("w " .. key .. " " .. kind, PAGE + 1) or {}
  if not has_room(max_pending, #unstarted) then
    return { "full" }
  elseif #unstarted > PAGE then
    unstarted[#unstarted] = nil
    local replaced = take_out_of_line(unstarted)
    offer_head(key)
    return { "again", unpack(replaced) }
  end
  local replaced = take_out_of_line(unstarted)
  put_in_queue(
    keys, kind, id, key, retention, delay,
    "type", kind, "params", params, "nonce", nonce, "retention", digits(retention), "attempt", "0", "token", "0"
  )
  return { "accepted", unpack(replaced) }
end

-- `since` is what the caller read. Queueing changes it, so a resend does nothing, and finds its own nonce.
function operations.add_again(keys, _, kind, id, key, since, nonce, max_pending)
  local record = read_record(keys[1])
  if not is_record_of(record, kind, key) then
    return false
  elseif is_replaced(id, record) then
    end_command(keys, id, record, "cancelled", "null")
    return UNFINISHED -- That may have emptied `pending`.
  end
  local requeued, retention = unpack(redis.call("HMGET", keys[1], "requeued", "retention"))
  if requeued == nonce then
    return "accepted"
  elseif record.since ~= since or (record.state ~= "failed" and record.state ~= "cancelled") then
    return "needless"
  end
  local params, attempt, token = unpack(redis.call("HMGET", keys[1], "params", "attempt", "token"))
  if not (params and is_number(retention) and is_number(attempt) and is_number(token)) then
    return "stripped"
  end
  refuse_if_memory_is_full()
  if not has_room(max_pending, 0) then
    return "full"
  end
  put_in_queue(keys, kind, id, key, tonumber(retention), 0, "requeued", nonce)
  redis.call("HDEL", keys[1], "outcome", "failures")
  redis.call("PERSIST", keys[1])
  redis.call("ZREM", order_key, LISTS[record.state] .. " " .. (since or "") .. " " .. id)
  return "accepted"
end
