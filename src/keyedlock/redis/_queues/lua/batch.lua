-- Apply one session's numbered batch of operations to one shard, and renew that session's lease.
-- Safe to resend: the same number gets the same notices back, and only renews the lease.
-- KEYS[1]  state    hash of MessagePack records: the shard, keys, tickets, sessions, their mail and answers
-- KEYS[2]  order    sorted set, by member: waiters, holders, each session's tickets, window logs
-- KEYS[3]  leases   sorted set: session id -> when to check its lease, in µs
-- KEYS[4]  idle     sorted set: an idle key or a finished window log -> when to drop it, in µs
-- KEYS[5]  kept     hash that never expires: the last fencing token, and standing reservoirs
-- ARGV[1]  JSON: [session id, batch number from 1, deadline in µs, lease in µs, how many of its tickets are
--          not granted yet, operations, owner, channel, whether Redis may evict keys].
--          The last three come with batch 1 only.
-- ARGV[2…] JSON terms, which operations refer to by their position in ARGV. Live terms are referred to as
--          [position, when they were answered in µs on the sender's clock, how many µs ago that was].
-- Returns  "<outcome> <now in µs> <when to send the next batch at the latest, or 0> <notices>", where outcome is
--          "ok"    applied, now or before
--          "late"  nothing was done: it is past its deadline
--          "gone"  not applied: the session has expired, or Redis has lost some of its batches
-- A script that fails half-way is not rolled back. So whatever reads another's records runs under `pcall`, and
-- what it cannot understand is passed over, and left for a version that can.
-- include: clock

local state_key, order_key, leases_key, idle_key, kept_key = unpack(KEYS)
local me, number, deadline, lease, waiting, batch, owner, channel, evicts = unpack(cjson.decode(ARGV[1]))

local NO_DEADLINE = "9999999999999999"
local NEVER = 2 ^ 53
local UNREADABLE = "what Redis has stored for it is damaged, or is of a later version"

local function text_at(reference)
  return ARGV[type(reference) == "table" and reference[1] or reference]
end

local wanted = { "shard", "s" .. me, "m" .. me }
for _, operation in ipairs(batch) do
  wanted[#wanted + 1] = "k" .. operation[3]
  if operation[1] == "leave" then
    wanted[#wanted + 1] = "t" .. me .. ":" .. operation[2]
  end
end
local packed = redis.call("HMGET", state_key, unpack(wanted))
-- Eviction takes one Redis key at a time. What is left would wedge the queues, so it counts as lost too.
local ttl = redis.call("PTTL", order_key)
local is_whole = packed[1] and ttl ~= -2 and redis.call("PTTL", leases_key) ~= -2

local function plan_shortcut()
  -- include: shortcut
end
if is_whole and not is_full then
  local ok, take_shortcut = pcall(plan_shortcut)
  if ok and take_shortcut then
    return take_shortcut()
  end
end

-- include: store

remember(wanted, is_whole and packed or {})
local shard = read("shard") or { serial = 0, sweep_at = 0, expires = 0 }
local session = read("s" .. me)

-- Making every function on every call would take a third of a small batch's time, so some wait until needed.
local function lazily(load)
  local loaded
  return function()
    loaded = loaded or load()
    return loaded
  end
end

-- include: shard, notices, keys, terms, queue, operations

local sweeper = lazily(function()
  -- include: sweep
end)
local other_operations = lazily(function()
  -- include: other_operations
end)
local function open_session()
  -- include: opening
end

local function reply(outcome, text)
  local look_at = "0"
  if outcome == "ok" and waiting > 0 then
    -- Whoever waits watches the other leases, so a dead holder is noticed without polling or a sweeper.
    local first = redis.call("ZRANGE", leases_key, "(0", "+inf", "BYSCORE", "LIMIT", 0, 2, "WITHSCORES")
    look_at = moment(tonumber(first[1] == me and first[4] or first[1] ~= me and first[2] or nil))
  end
  return string.format("%s %d %s ", outcome, now, look_at) .. text
end

local is_repeat = session and number == session.batch
if session and not is_alive(me) then
  return reply("gone", "")
elseif not is_repeat and number ~= (session and session.batch or 0) + 1 then
  return reply("gone", "")
elseif now > deadline then
  return reply("late", "")
elseif not session then
  local obstacle = open_session()
  if obstacle then
    return redis.error_reply(obstacle)
  end
end

session.batch, session.expires = number, now + lease
write("s" .. me, session)
keep_until(session.expires)
-- The sweep reads the record, so the sorted set may lag behind it, which saves most batches a write.
if session.check_at < session.expires - lease / 6 then
  session.check_at = session.expires
  schedule(leases_key, me, session.expires)
end
if is_repeat then
  save_shard(lease)
  return reply("ok", read("a" .. me) or "")
end

local mail = read("m" .. me)
if mail then
  notify(me, mail)
  write("m" .. me, false)
end
if shard.sweep_at <= now then
  sweeper()(#batch)
end
for _, operation in ipairs(batch) do
  local apply = operations[operation[1]] or other_operations()[operation[1]]
  local ok, problem = pcall(apply, unpack(operation, 2))
  if not ok then
    notify(me, ',["refused","' .. operation[2] .. '",' .. cjson.encode(problem == FULL and FULL.text or UNREADABLE) .. "]")
  end
end

local answer = table.concat(notices[me])
write("a" .. me, answer)
save_keys()
send_mail()
save_shard(lease)
return reply("ok", answer)
