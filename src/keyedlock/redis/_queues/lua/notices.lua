-- Notices tell sessions what was decided. A session is one process's lease on one shard.
-- A notice is a comma and a JSON array. The caller's go in its reply. Another session's are stored as pending for its
-- next reply, and are also published so that it need not wait for that.
-- Needs `me`, the caller's session id.

local notices = { [me] = {} }

local function is_alive(session_id)
  local session = read("s" .. session_id)
  return session and not session.ended and session.expires > now
end

local function notify(session_id, notice)
  local list = notices[session_id]
  if not list then
    list = {}
    notices[session_id] = list
  end
  list[#list + 1] = notice
end

-- A ticket's name is its session's id, a colon, and its number in that session.
local function owner_of(name)
  local colon = string.find(name, ":", 1, true)
  return string.sub(name, 1, colon - 1), string.sub(name, colon + 1)
end

-- `details` is empty, or starts with a comma.
local function notify_ticket(name, kind, details)
  local session_id, number = owner_of(name)
  notify(session_id, ',["' .. kind .. '","' .. number .. '"' .. details .. "]")
end

local function store_and_publish(session_id, text)
  if is_alive(session_id) then
    local session, pending = read("s" .. session_id), read("m" .. session_id) or ""
    write("m" .. session_id, pending .. text)
    -- The batch number and the offset let the session put this in order with its replies.
    redis.call("PUBLISH", session.channel, string.format("%s %d %d %s", session_id, session.batch, #pending, text))
  end
end

local function publish_notices()
  for session_id, list in pairs(notices) do
    if session_id ~= me then
      pcall(store_and_publish, session_id, table.concat(list))
    end
  end
end
