-- Opening and saving a key's record, with its meters. These do the arithmetic of `_memory/meters.py`.
-- include: window, bucket, reservoir

local kinds = { window = window, bucket = bucket, reservoir = reservoir }
local open_keys, rates_used, standing = {}, {}, {}

local function open_key(key)
  local state = open_keys[key]
  if not state then
    state = read("k" .. key) or { id = next_serial(), used = 0, holders = 0, waiting = 0 }
    state.key, open_keys[key] = key, state
  end
  return state
end

local function standing_field(state, rate_id)
  return "r" .. rate_id .. " " .. state.key
end

local function meter_of(state, rate)
  state.meters = state.meters or {}
  local meter = state.meters[rate.id]
  if not meter then
    local packed = rate.kind == "reservoir" and redis.call("HGET", kept_key, standing_field(state, rate.id))
    meter = packed and cmsgpack.unpack(packed) or kinds[rate.kind].new(rate)
    state.meters[rate.id], standing[meter] = meter, packed
  end
  rates_used[meter] = rate
  return meter
end

-- When the pause and all the rates allow `terms`, and whether a reservoir's refills never will.
local function ready_at(state, terms)
  local ready, is_hopeless = state.paused or 0, false
  for _, rate in ipairs(terms.rates) do
    local allowed = kinds[rate.kind].ready_at(meter_of(state, rate), rate, rate.per_call and 1 or terms.cost)
    ready = math.max(ready, allowed)
    is_hopeless = is_hopeless or (allowed == math.huge and rate.every ~= nil)
  end
  return ready, is_hopeless
end

-- Returns when the key's meters will equal a fresh key's. One that never will moves to the hash that is kept.
local function save_meters(state)
  local fresh = 0
  for rate_id, meter in pairs(state.meters) do
    local rate = rates_used[meter]
    local meter_fresh = rate and kinds[rate.kind].fresh_at(meter, rate) or meter.fresh
    if meter_fresh == math.huge then
      state.meters[rate_id], meter.fresh = nil, nil
      redis.call("HSET", kept_key, standing_field(state, rate_id), cmsgpack.pack(meter))
    else
      if standing[meter] then
        redis.call("HDEL", kept_key, standing_field(state, rate_id))
      end
      if meter_fresh <= now then
        state.meters[rate_id] = nil
        discard_log(meter)
      end
      meter.fresh, fresh = meter_fresh, math.max(fresh, meter_fresh)
    end
  end
  return fresh
end

local function save_keys()
  for key, state in pairs(open_keys) do
    local fresh = state.paused or 0
    if state.meters then
      fresh = math.max(fresh, save_meters(state))
    end
    local is_idle = state.holders == 0 and state.waiting == 0
    if fresh > now then
      -- A debt can put this further off than Redis can count.
      fresh = math.min(fresh, 2 ^ 53 - 1)
      keep_until(fresh)
      if is_idle and not state.scheduled then
        state.scheduled = true
        schedule(idle_key, "k" .. key, fresh)
      end
    elseif is_idle and state.scheduled then
      redis.call("ZREM", idle_key, "k" .. key)
    end
    state.key = nil
    write("k" .. key, (fresh > now or not is_idle) and state)
  end
end
