-- All the rates of a request at once, on a key's meters. These do the arithmetic of `_admission/meters.py`.
-- include: window, bucket, reservoir, quota

local kinds = { window = window, bucket = bucket, reservoir = reservoir, quota = quota }
local all, rates_used, standing = {}, {}, {}

local function standing_field(state, rate_id)
  return "r" .. rate_id .. " " .. state.key
end

local function fresh_at(meter)
  local rate = rates_used[meter]
  return rate and kinds[rate.kind].fresh_at(meter, rate) or meter.fresh or math.huge
end

local function find_meter(state, rate)
  state.meters = state.meters or {}
  local meter = state.meters[rate.id]
  if not meter then
    local packed = rate.kind == "reservoir" and redis.call("HGET", kept_key, standing_field(state, rate.id))
    meter = packed and cmsgpack.unpack(packed) or kinds[rate.kind].new(rate)
    state.meters[rate.id], standing[meter], meter.fresh = meter, packed, not packed and 0 or nil
  elseif rate.kind == "reservoir" and rates_used[meter] ~= rate and fresh_at(meter) <= now then
    -- A reservoir at rest is new to other amounts, whether or not it has been dropped yet.
    local old = meter
    meter = kinds[rate.kind].new(rate)
    state.meters[rate.id], standing[meter], meter.fresh = meter, standing[old], 0
  end
  return meter
end

local function meter_of(state, rate)
  local meter = find_meter(state, rate)
  rates_used[meter] = rate
  return meter
end

-- For an estimate, which must neither start a reservoir's period nor change whose amounts a meter goes by.
local function glance_at(state, rate)
  local meter = find_meter(state, rate)
  local is_reservoir = rate.kind == "reservoir" or rate.kind == "quota"
  return is_reservoir and { level = meter.level, began = meter.began, n = meter.n } or meter
end

function all.ready_at(state, terms, is_estimate)
  local get_meter = is_estimate and glance_at or meter_of
  local ready, is_hopeless, slowest = state.paused or 0, false, nil
  for _, rate in ipairs(terms.rates) do
    local allowed = kinds[rate.kind].ready_at(get_meter(state, rate), rate, rate.per_call and 1 or terms.cost)
    if allowed > ready then
      ready, slowest = allowed, allowed > now and rate.id or nil
    end
    is_hopeless = is_hopeless or (allowed == math.huge and rate.every ~= nil)
  end
  return ready, is_hopeless, slowest
end

function all.allowances(state, terms)
  local parts = {}
  for i, rate in ipairs(terms.rates) do
    local left, whole_in = kinds[rate.kind].allowance(glance_at(state, rate), rate)
    parts[i] = string.format(",[%d,%s]", math.max(0, left), whole_in and string.format("%.17g", whole_in) or "null")
  end
  return table.concat(parts)
end

-- As `misfit` in `_api/terms.py`.
function all.is_too_costly(terms)
  for _, rate in ipairs(terms.rates) do
    local largest = rate.burst or (rate.kind == "reservoir" and math.max(rate.n, rate.refill or math.huge) or rate.n)
    if not rate.per_call and terms.cost > largest then
      return true
    end
  end
  return false
end

function all.learn_calendars(terms)
  for _, rate in ipairs(terms.rates) do
    if rate.kind == "quota" then
      quota.learn(rate)
    end
  end
end

function all.knows(terms)
  for _, rate in ipairs(terms.rates) do
    if not kinds[rate.kind] or (rate.kind == "quota" and not quota.is_known(rate)) then
      return false
    end
  end
  return true
end

-- Whether the cost can be drawn as of a later time. Reservoirs and quotas count only in the present, and a
-- window's time is a guess once too much of the logs has been read.
function all.may_book(state, terms)
  for _, rate in ipairs(terms.rates) do
    local is_present_only = rate.kind == "reservoir" or rate.kind == "quota"
    if is_present_only and kinds[rate.kind].ready_at(meter_of(state, rate), rate, rate.per_call and 1 or terms.cost) > now then
      return false
    end
  end
  return log_reads_left > 0
end

function all.draw(state, terms, due)
  for _, rate in ipairs(terms.rates) do
    local meter = meter_of(state, rate)
    kinds[rate.kind].draw(meter, rate, rate.per_call and 1 or terms.cost, due)
    meter.limit = rate.burst or rate.refill or rate.n -- For the inspector.
  end
end

function all.refund(state, terms, ticket)
  for _, rate in ipairs(terms.rates) do
    kinds[rate.kind].refund(meter_of(state, rate), rate, rate.per_call and 1 or terms.cost, ticket.at)
  end
end

function all.settle(state, terms, cost, drawn_at)
  for _, rate in ipairs(terms.rates) do
    if cost > terms.cost and not rate.per_call then
      kinds[rate.kind].draw(meter_of(state, rate), rate, cost - terms.cost, now)
    elseif not rate.per_call then
      kinds[rate.kind].refund(meter_of(state, rate), rate, terms.cost - cost, drawn_at)
    end
  end
end

function all.add(state, terms, amount)
  for _, rate in ipairs(terms.rates) do
    if rate.kind == "reservoir" then
      reservoir.draw(meter_of(state, rate), rate, -amount, now)
    end
  end
end

-- Returns when the key's meters will equal a fresh key's. One that never will moves to the hash that is kept.
function all.save(state)
  local fresh = 0
  for rate_id, meter in pairs(state.meters) do
    local meter_fresh = fresh_at(meter)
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

return all
