-- What a key has learnt of its service's real limit. It does the same arithmetic as `_admission/learning.py`, which
-- gives the reasons. A key's `learnt` may have a `slowdown`, and an observation each of `calls` and of `cost`.

local FIRST_CUT, LATER_CUT, LEAST_SHARE = 0.5, 0.9, 1e-6
local RECOVERY_STARTS, SHORTEST_RECOVERY, LONGEST_RECOVERY = 1000, 10000000, 300000000
local LEAST_MEASURED, EASING, LONGEST_PACE, SHORTEST_CALL = 1000000, 200000, 60000000, 20000
local DISCOUNT_STEP = 0.25

local learning = {}

local function spacing_of(terms, cost)
  local shortest, spacing = math.huge, nil
  for _, rate in ipairs(terms.rates) do
    local period = rate.per or rate.every
    if period and (rate.kind == "bucket" or period <= LONGEST_PACE) then
      local own = (rate.per_call and 1 or cost) * period / (rate.refill or rate.n)
      if period < shortest or (period == shortest and own > spacing) then
        shortest, spacing = period, own
      end
    end
  end
  return spacing
end

local function share_at(slowdown, at)
  local progress = math.min(math.max(0, at - slowdown.since) / slowdown.span, 1)
  return slowdown.low ^ (1 - progress * progress * progress)
end

local function slowdown_ready_at(slowdown, terms, used)
  local ready, needed = slowdown.next_start, terms.slots and math.min(1, (used + terms.weight) / terms.slots)
  if needed and used > 0 and needed > slowdown.low then
    local progress = (1 - math.log(needed) / math.log(slowdown.low)) ^ (1 / 3)
    ready = math.max(ready, slowdown.since + slowdown.span * progress)
  end
  return math.min(ready, slowdown.since + slowdown.span)
end

local function span_for_slots(slowdown)
  if now - slowdown.since < LEAST_MEASURED then
    return slowdown.span
  end
  return RECOVERY_STARTS * slowdown.low * (now - slowdown.since) / slowdown.starts
end

local function note_start(slowdown, terms, cost, at)
  local spacing = spacing_of(terms, cost * slowdown.discount) or SHORTEST_CALL * terms.weight / (terms.slots or 1)
  slowdown.starts = slowdown.starts + 1
  local eased = (at + slowdown.since + EASING) / 2
  slowdown.next_start = math.max(slowdown.next_start, at + spacing / share_at(slowdown, at), eased)
end

local function settle(slowdown, terms, token, cost)
  if token > slowdown.token then
    local real, charged = spacing_of(terms, cost), spacing_of(terms, terms.cost * slowdown.discount)
    slowdown.next_start = slowdown.next_start + ((real or 0) - (charged or 0)) / share_at(slowdown, now)
  end
  if cost > 0 then
    slowdown.discount = slowdown.discount + DISCOUNT_STEP * (cost / math.max(cost, terms.cost) - slowdown.discount)
  end
end

local function observation_ready_at(observation, amount)
  if not observation or amount <= observation.left then
    return 0
  end
  return math.min(observation.ends_at, observation.at + (amount - observation.left) / observation.refill)
end

local function spend(observation, amount, token)
  if observation and token > observation.token then
    observation.left = observation.left - amount
  end
end

function learning.ends_at(learnt)
  local slowdown, calls, cost = learnt.slowdown, learnt.calls, learnt.cost
  return math.max(slowdown and slowdown.since + slowdown.span or 0, calls and calls.ends_at or 0, cost and cost.ends_at or 0)
end

function learning.slowed(learnt)
  if math.max(observation_ready_at(learnt.calls, 1), observation_ready_at(learnt.cost, 1)) > now then
    return 1
  end
  return learnt.slowdown and 1 - share_at(learnt.slowdown, now) or 0
end

function learning.ready_at(learnt, terms, used)
  local ready = learnt.slowdown and slowdown_ready_at(learnt.slowdown, terms, used) or 0
  return math.max(ready, observation_ready_at(learnt.calls, 1), observation_ready_at(learnt.cost, terms.cost))
end

function learning.draw(learnt, terms, due)
  if learnt.slowdown then
    note_start(learnt.slowdown, terms, terms.cost, due)
  end
  learning.correct(learnt, math.huge, 1, terms.cost)
end

function learning.settle(learnt, terms, token, cost)
  if learnt.slowdown then
    settle(learnt.slowdown, terms, token, cost)
  end
  learning.correct(learnt, token, 0, cost - terms.cost)
end

function learning.correct(learnt, token, calls, cost)
  spend(learnt.calls, calls, token)
  spend(learnt.cost, cost, token)
end

function learning.back_off(learnt, terms, token, last_token, used, pause)
  local old = learnt.slowdown and learnt.slowdown.since + learnt.slowdown.span > now and learnt.slowdown
  local since = math.max(now + pause, old and old.since or 0)
  if old and token <= old.token then
    old.since = pause > 0 and since or old.since
    return false
  end
  local share = old and share_at(old, now) or 1
  local discount = old and old.discount + DISCOUNT_STEP * (1 - old.discount) or 1
  local spacing = spacing_of(terms, terms.cost * discount)
  if not spacing and terms.slots then
    share = math.min(share, math.max(used, terms.weight) / terms.slots)
  end
  local span = old and not spacing and span_for_slots(old) or RECOVERY_STARTS * (spacing or 0)
  learnt.slowdown = {
    low = math.max(LEAST_SHARE, share * (old and LATER_CUT or FIRST_CUT)),
    since = since,
    span = math.min(math.max(SHORTEST_RECOVERY, span), LONGEST_RECOVERY),
    token = last_token,
    next_start = old and old.next_start or now,
    starts = 0,
    discount = discount,
  }
  note_start(learnt.slowdown, terms, old and terms.cost or math.min(terms.cost, 1), now)
  return true
end

function learning.observe(learnt, kind, observation)
  local old = learnt[kind]
  if not old or old.token <= observation.token or old.ends_at <= now then
    learnt[kind] = observation
  end
end

function learning.resume(learnt)
  local slowdown = learnt.slowdown
  if slowdown and slowdown.since > now then
    slowdown.since, slowdown.next_start = now, now
  end
end

return learning
