-- List the keys in one step of a scan of a shard. It writes nothing.
-- KEYS[1]  state or kept, as in batch.lua
-- ARGV[1]  kind: "k" for the keys in `state`, or "r" for the persistent reservoirs in `kept`
-- ARGV[2]  cursor, from "0"
-- ARGV[3…] prefixes: a key's text must start with one of these
-- Returns  JSON: [the next cursor or "0", [text, holders, waiters, a persistent reservoir's id or ""], …].
--          The counts of a damaged record are -1.
-- include: clock

local hash_key, kind, cursor = KEYS[1], ARGV[1], ARGV[2]
local learning = (function()
  -- include: learning
end)()

local function is_wanted(text)
  for i = 3, #ARGV do
    if string.sub(text, 1, #ARGV[i]) == ARGV[i] then
      return true
    end
  end
end

-- Returns nothing for a key that equals a fresh one, and only waits to be swept.
local function summarise(text, packed)
  local state = cmsgpack.unpack(packed)
  local fresh = state.paused or 0
  for _, meter in pairs(state.meters or {}) do
    fresh = math.max(fresh, meter.fresh)
  end
  if state.learnt then
    fresh = math.max(fresh, learning.ends_at(state.learnt))
  end
  assert(state.holders % 1 == 0 and state.waiting % 1 == 0)
  if state.holders ~= 0 or state.waiting ~= 0 or fresh > now then
    return { text, state.holders + 0, state.waiting + 0, "" }
  end
end

-- A reservoir's id starts with "r" too, which tells its field from "recovery".
local page = redis.call("HSCAN", hash_key, cursor, "MATCH", kind == "r" and "rr*" or "k*", "COUNT", 500)
local reply, fields = { page[1] }, page[2]
for i = 1, #fields, 2 do
  local rate_id, text = string.match(fields[i], kind == "r" and "^r(%S*) ?(.*)$" or "^(k)(.*)$")
  if kind == "r" and is_wanted(text) then
    reply[#reply + 1] = { text, 0, 0, rate_id }
  elseif is_wanted(text) then
    local is_valid, summary = pcall(summarise, text, fields[i + 1])
    reply[#reply + 1] = not is_valid and { text, -1, -1, "" } or summary
  end
end
return cjson.encode(reply)
