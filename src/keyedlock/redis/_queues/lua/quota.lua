-- A Quota's meter: what is left (`level`) of `n` in the period that `began` and `ends`.
-- Lua knows no time zones, so a request brings the `bounds` of a few periods.

local quota = {}
-- Rate id -> bounds that came with this batch, for a waiter whose own have run out.
local newer_bounds = {}

local function period_in(bounds)
  for i = 2, bounds and #bounds or 0 do
    if now < bounds[i] then
      return math.min(bounds[i - 1], now), bounds[i]
    end
  end
end

local function period_of(rate)
  return period_in(period_in(rate.bounds) and rate.bounds or newer_bounds[rate.id])
end

local function spent_in(meter, start)
  return meter.began and meter.began >= start and meter.n - meter.level or 0
end

local function catch_up(meter, rate)
  local start, ends = period_of(rate)
  meter.level, meter.n, meter.began, meter.ends = rate.n - spent_in(meter, start), rate.n, start, ends
end

function quota.learn(rate)
  newer_bounds[rate.id] = rate.bounds
end

function quota.is_known(rate)
  return period_of(rate) ~= nil
end

function quota.new(rate)
  return { level = rate.n }
end

function quota.fresh_at(meter)
  return meter.level == meter.n and 0 or meter.ends or 0
end

function quota.ready_at(meter, rate, cost)
  catch_up(meter, rate)
  return cost <= meter.level and 0 or meter.ends
end

function quota.draw(meter, rate, cost)
  catch_up(meter, rate)
  meter.level = meter.level - cost
end

function quota.refund(meter, rate, amount, drawn_at)
  if quota.is_known(rate) then
    catch_up(meter, rate)
  end
  if meter.ends and drawn_at >= meter.began then
    meter.level = math.min(meter.n, meter.level + amount)
  end
end

function quota.allowance(meter, rate)
  local start, ends = period_of(rate)
  return rate.n - spent_in(meter, start), ends - now
end
