-- Read some keys of one shard, each at one instant. It writes nothing.
-- KEYS[1…3]  state, order and kept, as in batch.lua
-- ARGV[1]    rows: how many holders, and how many waiters, to read of each key
-- ARGV[2]    JSON: requests, each [text, ids of its persistent reservoirs, the place of the last holder that
--            was read or false, the same for waiters]
-- Returns    JSON: [now in µs, answer, …], where an answer is {state, holders, waiters}, or false for a damaged
--            key. Numbers are strings. Once it has read enough it stops, and the caller asks for the rest.
-- include: clock

local state_key, order_key, kept_key, rows = KEYS[1], KEYS[2], KEYS[3], tonumber(ARGV[1])
local MAX_EXPIRED_DRAWS = 2000
local reads_left, refusal = 1000, nil

-- Records a refused command, so that a missing ACL right is not reported as damaged data.
local function ask(...)
  local reply = redis.pcall(...)
  if type(reply) == "table" and reply.err then
    refusal = reply
    error(reply.err)
  end
  return reply
end

local function read(key, field)
  reads_left = reads_left - 1
  local packed = ask("HGET", key, field)
  return packed and cmsgpack.unpack(packed)
end

-- cjson keeps only 14 digits, and a token has 16.
local function exact(value)
  if type(value) == "table" then
    for field, inner in pairs(value) do
      value[field] = exact(inner)
    end
  end
  return type(value) == "number" and string.format("%.17g", value) or value
end

local function read_tickets(prefix, name_starts_at, after)
  local first, tickets = after and "(" .. after or "[" .. prefix, {}
  for i, place in ipairs(ask("ZRANGE", order_key, first, "(" .. prefix .. "~", "BYLEX", "LIMIT", 0, rows)) do
    local name = string.sub(place, name_starts_at)
    tickets[i] = read(state_key, "t" .. name)
    tickets[i].session = read(state_key, "s" .. string.match(name, "^[^:]+"))
  end
  return tickets
end

-- A window's log keeps expired entries until the next request, so subtract them from what is used.
local function discount_expired(meter, per)
  local last = string.format("(%s%016d", meter.log, math.max(0, now - per + 1))
  local entries = ask("ZRANGE", order_key, "[" .. meter.log, last, "BYLEX", "LIMIT", 0, MAX_EXPIRED_DRAWS)
  for _, entry in ipairs(entries) do
    meter.used = meter.used - tonumber(string.sub(entry, 30))
  end
  meter.is_stale, reads_left = #entries == MAX_EXPIRED_DRAWS, reads_left - #entries
end

local function read_key(text, persistent, last_holder, last_waiter)
  local state = read(state_key, "k" .. text)
  if state == false then
    state = { id = "none", used = 0, holders = 0, waiting = 0 }
  end
  state.meters = state.meters or {}
  for rate_id, meter in pairs(state.meters) do
    if meter.log and meter.fresh > now then
      discount_expired(meter, string.match(rate_id, "^w(.-)c?%+*$") * 1000000)
    end
  end
  for _, rate_id in ipairs(persistent) do
    state.meters[rate_id] = read(kept_key, "r" .. rate_id .. " " .. text) or state.meters[rate_id]
  end
  local holders = read_tickets("h" .. state.id, 30, last_holder)
  local waiters = read_tickets("q" .. state.id, 42, last_waiter)
  return cjson.encode(exact({ state = state, holders = holders, waiters = waiters }))
end

local reply = { digits(now) }
for _, request in ipairs(cjson.decode(ARGV[2])) do
  local is_valid, answer = pcall(read_key, unpack(request))
  if refusal then
    return refusal
  end
  reply[#reply + 1] = is_valid and answer or "false"
  if reads_left <= 0 then
    break
  end
end
return "[" .. table.concat(reply, ",") .. "]"
