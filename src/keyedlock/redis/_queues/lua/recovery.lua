-- Recovery: after Redis may have forgotten holders, the shard grants no slot until each of them must know.
-- `kept` has its record. It lasts until `ends`, and until each session in `awaited` has reported or its time has come.

-- A holder that the replicas may not know of gives up within this long of losing its master. See `link.py`.
local AFTER_PROMOTION = 1000000
-- Replicas confirm what they have about once a second.
local CONFIRMATION = 2000000
-- No master is replaced sooner than this after its last write, other than by a handover that loses nothing.
local WATCH_EVERY = 250000

local stored = redis.call("HMGET", kept_key, "recovery", "promotion", "token")
local record, last_promotion, last_grant = stored[1] and cmsgpack.unpack(stored[1]), stored[2], tonumber(stored[3])
local recovery = {}

local function save()
  redis.call("HSET", kept_key, "recovery", cmsgpack.pack(record))
end

-- Returns when it may be over, or nothing if it is.
function recovery.recheck_at()
  if record and now < record.ends then
    return record.ends
  end
  for _, moment in pairs(record and record.awaited or {}) do
    if now < moment then
      return math.min(moment, math.ceil(now + (now - record.since) / 4))
    end
  end
end

local function begin()
  if not recovery.recheck_at() then
    record = { since = now, ends = now, awaited = {} }
  end
end

local function last_until(moment)
  if moment > now then
    begin()
    record.ends = math.max(record.ends, moment)
    save()
  end
end

-- The caller has found its own writes gone, so anyone's may be.
function recovery.note_loss()
  begin()
  last_until(record.since + lease)
  shard.watch_at = 0
end

-- The session has no hold that this server does not know of.
function recovery.note_report(session_id)
  if record and record.awaited[session_id] then
    record.awaited[session_id] = nil
    save()
  end
end

-- The old master may have renewed a session after this copy was made, though not for long: see `follow_replicas`.
local function await_session(session_id)
  local other = read("s" .. session_id)
  if other and not other.ended and session_id ~= me then
    local its_lease = other.lease or lease
    record.awaited[session_id] = math.min(now, other.expires + CONFIRMATION) + its_lease
    notify(session_id, ',["look","",' .. digits(now) .. "]")
  end
end

local function notice_promotion(field)
  local history = field("master_replid")
  if history ~= last_promotion and string.find(field("master_replid2") or "", "[^0]") then
    begin()
    for _, session_id in ipairs(redis.call("ZRANGE", leases_key, 0, -1)) do
      pcall(await_session, session_id)
    end
    last_until(now + math.min(AFTER_PROMOTION, lease))
    redis.call("HSET", kept_key, "promotion", history)
  end
end

-- A fresh server has had no holders. What tells a restart from that is a contact or a grant from before it started.
local function notice_restart(field)
  local clock, uptime = tonumber(field("server_time_usec")), tonumber(field("uptime_in_seconds"))
  local first_second = clock and uptime and (math.floor(clock / 1000000) - uptime) * 1000000
  for _, earlier in ipairs({ first_contact or 0, last_grant or 0 }) do
    if first_second and 0 < earlier and earlier < first_second then
      last_until(first_second + 1000000 + lease)
    end
  end
end

-- A promoted replica waits only for the sessions that it has. So the caller is told that it is *exposed* until every
-- replica has a recent renewal of its own.
local function follow_replicas(field, info)
  local replicas, confirmed = 0, nil
  for offset in string.gmatch(info, "state=online,offset=(%d+)") do
    replicas, confirmed = replicas + 1, math.min(confirmed or math.huge, tonumber(offset))
  end
  -- After a slot has moved or a master has restarted, earlier offsets and confirmations say nothing of these replicas.
  if session.history ~= field("master_replid") then
    session.history, session.unconfirmed, session.replicated_at = field("master_replid"), nil, nil
  end
  local sent = session.unconfirmed
  if sent and confirmed and confirmed > sent.offset then
    session.replicated_at, sent = sent.at, nil
  end
  session.unconfirmed = sent or { offset = tonumber(field("master_repl_offset")), at = now }
  session.lease = lease
  keep_until(now + 2 * lease + CONFIRMATION)

  local is_exposed = now - (session.replicated_at or 0) > lease / 2 + CONFIRMATION
  if is_exposed ~= session.is_exposed then
    session.is_exposed = is_exposed
    local to_wait_for = may_run("WAIT", 1, 1) and replicas or 0
    notify(me, string.format(',["replicas","",%s,%d]', tostring(is_exposed), to_wait_for))
  end
  if is_exposed then
    session.watch_at = number == 1 and now or now + WATCH_EVERY / 2
  end
end

-- A backup starts a backlog too, but it asks with SYNC, and a replica with PSYNC.
local function expects_replicas(field, info)
  if field("repl_backlog_active") ~= "1" then
    return false
  elseif string.find(info, "state=online,offset=[1-9]") then -- A backup confirms nothing.
    return true
  end
  local commands = redis.pcall("INFO", "commandstats")
  local has_only_backups = type(commands) == "string"
    and string.find(commands, "cmdstat_sync:", 1, true)
    and not string.find(commands, "cmdstat_psync:", 1, true)
  return not has_only_backups
end

-- Looks for a restart or a promotion, and says whether the shard is recovering.
function recovery.watch()
  shard.watch_at, session.watch_at = now + WATCH_EVERY, now + lease / 6
  local info = may_run("INFO", "server") and redis.pcall("INFO", "server", "replication")
  if type(info) == "string" then
    local function field(name)
      local _, colon = string.find(info, "\n" .. name .. ":", 1, true)
      return colon and string.match(info, "^%w+", colon + 1)
    end

    notice_restart(field)
    notice_promotion(field)
    if expects_replicas(field, info) then
      follow_replicas(field, info)
    elseif session.is_exposed then -- Redis has stopped expecting its replicas back.
      session.is_exposed = false
      notify(me, ',["replicas","",false,0]')
    end
  end
  recovery.note_report(me)
  if recovery.recheck_at() then
    shard.watch_at = 0
    return true
  elseif record then
    redis.call("HDEL", kept_key, "recovery")
  end
end

return recovery
