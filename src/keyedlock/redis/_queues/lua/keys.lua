-- Opening and saving a key's record.

local DAY = 86400 * 1000000

-- Whether a window had more expired entries than one call may drop.
local is_log_behind = false
local learning = lazily(function()
  -- include: learning
end)
local rates = lazily(function()
  -- include: rates
end)
local added_ids = lazily(function()
  -- include: added_ids
end)
local open_keys = {}

local function open_key(key)
  local state = open_keys[key]
  if not state then
    state = read("k" .. key) or { id = next_serial(), used = 0, holders = 0, waiting = 0, recount_at = NEVER, key = key }
    assert(state.id and state.used + state.holders + state.waiting)
    state.key, open_keys[key] = key, state
  end
  return state
end

local FULL = { text = "Redis has reached maxmemory, so it takes no new keys" }

-- Work that was accepted must be able to finish, so keyedlock's own locks, whose names start with one "$", are let in.
local function open_key_if_room(key)
  if is_full and not read("k" .. key) and not string.find(key, "^..%$[^$]") then
    error(FULL)
  end
  return open_key(key)
end

-- Returns when the pause, what the key has learnt, and all the rates allow `terms`; whether the cost exceeds a
-- reservoir's refill, so that they never will; and the slowest rate's id.
local function ready_at(state, terms, is_estimate)
  local ready = state.paused or 0
  if state.learnt then
    ready = math.max(ready, learning().ready_at(state.learnt, terms, state.used))
  end
  if terms.rates[1] then
    return rates().ready_at(state, terms, ready, is_estimate)
  end
  return ready, false
end

-- For a key that may now be forgotten sooner than the sweep was told.
local function unschedule(state)
  if state.scheduled then
    anchor_idle()
    redis.call("ZREM", idle_key, "k" .. state.key)
    state.scheduled = nil
  end
end

local function save_key(key, state)
  local fresh = state.paused or 0
  if state.meters then
    fresh = math.max(fresh, rates().save(state))
  end
  if state.learnt then
    local ends_at = learning().ends_at(state.learnt)
    fresh, state.learnt = math.max(fresh, ends_at), ends_at > now and state.learnt or nil
  end
  local is_idle = state.holders == 0 and state.waiting == 0
  if is_idle and state.live then -- Even setting a missing field to nil can make Lua rebuild the table.
    state.live = nil
  end
  if fresh > now then
    -- A large debt can put this beyond the times that Redis can store.
    fresh = math.min(fresh, NEVER - 1)
    keep_until(fresh)
    if is_idle and not state.scheduled then
      state.scheduled = true
      schedule(idle_key, "k" .. key, fresh)
    end
  elseif is_idle then
    unschedule(state)
  end
  return fresh > now or not is_idle
end

local function save_keys()
  for key, state in pairs(open_keys) do
    local ok, is_needed = pcall(save_key, key, state)
    state.key = nil
    write("k" .. key, (is_needed or not ok) and state)
  end
end

-- A ticket's terms are JSON. Live limits, which come from the user's function, replace the part before "weight".
-- A key's `live` is the newest such part, with when the function answered and in which session.

local function split_terms(text)
  local cut = string.find(text, '"weight"', 1, true)
  return string.sub(text, 1, cut - 1), string.sub(text, cut)
end

-- Stores live limits as the key's, unless it has newer ones. Returns whether the limits changed.
local function learn_limits(state, reference)
  -- Its age counts back from when it was sent, or an old answer that the network held up would pass for the newest.
  local live, stamp, at = state.live, reference[2], math.min(now, reference[4] or now) - reference[3]
  -- Network delay makes `at` imprecise, so one session's answers are ordered by its own clock.
  if live and (live.by == me and stamp < live.stamp or live.by ~= me and at < live.at) then
    return false
  end
  state.live = { text = split_terms(text_at(reference)), by = me, stamp = stamp, at = at }
  return not live or live.text ~= state.live.text
end

-- Gives a ticket with live limits the newest ones. Returns its terms, and whether it can never fit them.
local function apply_live(state, ticket)
  local terms = terms_of(ticket.terms)
  if not (terms.live and state.live) then
    return terms, false
  end
  local limits, rest = split_terms(ticket.terms)
  if limits == state.live.text then
    return terms, false
  end
  ticket.terms, ticket.is_rejudged = state.live.text .. rest, true
  terms = terms_of(ticket.terms)
  return terms, (terms.slots and terms.weight > terms.slots) or (terms.rates[1] and rates().is_too_costly(terms))
end
