-- Admission, as in `_admission`: only a key's head is admitted, with its slots and all its rates.
-- A ticket's `place` is its member of the index:
--   waiter   "q", the key's id, its priority's rank (16), a serial (12), its name
--   holder   "h", the key's id, when its max_hold ends (16), its name

local MAX_BACKDATE = 10000
local MOST_TO_RECOUNT = 200

-- Bounds a script's running time. If work is left over, the head is told to recheck at once.
local steps_left = 400
-- Whether dead sessions still have tickets that the sweep has not reached.
local is_sweep_behind = false
-- Whether a dead session has records that the sweep cannot read.
local is_sweep_stuck = false

local function holder_name(place)
  return string.sub(place, 30)
end

local function find_head(state)
  state.head, state.priority = nil, nil
  local place = state.waiting > 0 and members("q" .. state.id, 1)[1]
  if place then
    state.head = string.sub(place, 42)
    state.priority = terms_of(read("t" .. state.head).terms).priority
  end
end

local function add_waiter(state, name, ticket, terms)
  ticket.place = "q" .. state.id .. terms.rank .. next_serial() .. name
  index[ticket.place], state.waiting, ticket.since = true, state.waiting + 1, now
  if not state.head or terms.priority < state.priority then
    state.head, state.priority = name, terms.priority
  end
end

local function unqueue(state, name, ticket)
  index[ticket.place], state.waiting = false, state.waiting - 1
  if state.head == name then
    find_head(state)
  end
end

-- Counts the calls and the cost that a key has admitted since it last had no holder, not counting the first. A holder
-- keeps the counts as of its admission, so that `observe` can tell what was admitted since.
local function add_to_tally(state, ticket, terms, at)
  if state.holders > 0 then
    local tally = state.tally or { 0, 0, at }
    tally[1], tally[2] = tally[1] + 1, tally[2] + terms.cost
    state.tally, ticket.calls = tally, tally[1]
    if tally[2] ~= tally[1] or ticket.spent then -- Left out while it says nothing new, for speed.
      ticket.spent = tally[2]
    end
  elseif state.tally or ticket.calls then
    state.tally, ticket.calls, ticket.spent = nil, nil, nil
  end
end

-- The work may start `at`: now, or for a ticket that is booked ahead, at the moment that its rates allow.
local function grant(state, name, ticket, terms, due)
  local at = math.max(now, math.ceil(due))
  if terms.rates[1] then
    rates().draw(state, terms, at > now and at or due)
  end
  if state.learnt then
    learning().draw(state.learnt, terms, at > now and at or due)
  end
  add_to_tally(state, ticket, terms, at)
  local deadline = NO_DEADLINE
  if terms.max_hold then
    deadline = string.format("%016d", at + terms.max_hold)
    state.expires = math.min(state.expires or math.huge, tonumber(deadline))
  end
  ticket.token, ticket.at, ticket.place = next_token(), at, "h" .. state.id .. deadline .. name
  index[ticket.place], state.holders, state.used = true, state.holders + 1, state.used + terms.weight
  -- A waiter of version 0.2 with quotas or live limits gives back a grant that lacks this last field.
  local admitted_terms = ticket.is_rejudged and "," .. cjson.encode(ticket.terms)
    or (ticket.since and (terms.live or terms.quotas) and ",false" or "")
  ticket.drew_quotas = terms.quotas and true -- Version 0.2 refunds a quota only if this is set.
  notify_ticket(name, at > now and "booked" or "granted", string.format(",%d,%d", ticket.token, at) .. admitted_terms)
end

local function remove(state, name, ticket)
  if ticket.token then
    index[ticket.place], state.holders = false, state.holders - 1
    state.used = state.used - terms_of(ticket.terms).weight
    if state.holders == 0 and state.expires then
      state.expires = nil
    end
  else
    unqueue(state, name, ticket)
  end
  index["o" .. name] = false
  write("t" .. name, false)
end

-- What a holder had drawn from its rates when it was taken away, kept until its process asks for a refund.
local charges = lazily(function()
  local charges = {}

  -- A charge is kept until time has given it back anyway, and for a day at most.
  function charges.keep(name, ticket)
    local span = 0
    for _, rate in ipairs(terms_of(ticket.terms).rates) do
      span = math.max(span, rate.per and rate.per * (rate.burst or rate.n) / rate.n or rate.every or DAY)
    end
    local expires = ticket.at + math.min(span, DAY)
    if expires > now then
      write("c" .. name, { terms = ticket.terms, at = ticket.at })
      schedule(idle_key, "c" .. name, expires)
    end
  end

  function charges.refund(state, name)
    local charge = read("c" .. name)
    if charge then
      write("c" .. name, false)
      anchor_idle()
      redis.call("ZREM", idle_key, "c" .. name)
      rates().refund(state, terms_of(charge.terms), charge)
    end
  end

  return charges
end)

-- Removes a ticket without its process's word. Only that process knows whether the work started, and may ask for a
-- refund.
local function take_away(state, name, ticket)
  remove(state, name, ticket)
  if ticket.token and terms_of(ticket.terms).rates[1] then
    charges().keep(name, ticket)
  end
end

-- `more` is empty, or starts with a comma.
local function describe_holder(name, ticket, more)
  local session = read("s" .. owner_of(name))
  local owner = cjson.encode(session and session.owner or "")
  return string.format("[%d,%d,%s,%d", ticket.token, terms_of(ticket.terms).weight, owner, now - ticket.at) .. more .. "]"
end

-- Removes a dead session's ticket. A holder is reported to the head's session, or else to the caller.
local function reap(state, name, ticket)
  take_away(state, name, ticket)
  local session = read("s" .. owner_of(name))
  if ticket.token and not (session and session.ended) then
    local recipient = state.head and owner_of(state.head)
    local notice = ',["reaped","",' .. cjson.encode(state.key) .. "," .. describe_holder(name, ticket, "") .. "]"
    notify(recipient and is_alive(recipient) and recipient or me, notice)
  end
end

local function drop_lapsed_holders(state)
  local limit = math.max(1, math.min(steps_left, 32))
  local places = members("h" .. state.id, limit)
  -- If a whole page has lapsed there may be more, so have the head recheck now.
  local expires = #places == limit and now or nil
  local found_live = false
  for _, place in ipairs(places) do
    local name, deadline = holder_name(place), string.sub(place, 14, 29)
    if tonumber(deadline) <= now then
      take_away(state, name, read("t" .. name))
      notify_ticket(name, "expired", "")
    elseif not is_alive(owner_of(name)) then
      reap(state, name, read("t" .. name))
    elseif not found_live then
      found_live, expires = true, deadline ~= NO_DEADLINE and tonumber(deadline) or nil
    end
  end
  state.expires, steps_left = state.holders > 0 and expires or nil, steps_left - #places
end

-- How far ahead of its rates a ticket may be booked, so that a slow link wastes none of them.
local function booking_lead_of(name)
  local session = read("s" .. owner_of(name))
  return session and session.lead or 0
end

-- Admits heads while they fit. If only time holds the next one back, `state.due` says until when.
local function admit(state)
  local earliest = state.due and state.due <= now and math.max(state.due, now - MAX_BACKDATE) or now
  state.due, state.obstacle = nil, nil
  while state.head do
    local name = state.head
    local ticket = read("t" .. name)
    local text = ticket.terms
    local terms, never_fits = apply_live(state, ticket)
    local is_dead = not is_alive(owner_of(name))
    if ticket.terms ~= text then
      write("t" .. name, ticket)
    end
    if never_fits and steps_left <= 0 then
      ticket.terms, state.due = text, now
      return
    elseif never_fits then
      remove(state, name, ticket)
      notify_ticket(name, "unfit", "")
    elseif not is_dead and terms.slots and state.used + terms.weight > terms.slots then
      return
    elseif steps_left <= 0 then
      state.due = now
      return
    elseif is_dead then
      reap(state, name, ticket)
    elseif is_recovering and terms.slots and recovery().recheck_at() then
      state.due = recovery().recheck_at()
      return
    elseif terms.rates[1] and not rates().knows(terms) then
      -- We lack its kind of rate or its quota's bounds, so have its own process recheck.
      notify_ticket(name, "due", "," .. digits(now) .. ",0")
      return
    else
      local ready, exceeds_refill, obstacle = ready_at(state, terms)
      if ready <= now or (ready <= now + booking_lead_of(name) and (state.paused or 0) <= now and rates().may_book(state, terms)) then
        unqueue(state, name, ticket)
        grant(state, name, ticket, terms, math.max(ready, earliest))
        write("t" .. name, ticket)
      elseif exceeds_refill then
        remove(state, name, ticket)
        notify_ticket(name, "unfit", "")
      else
        state.due, state.obstacle = ready < math.huge and ready or nil, obstacle
        return
      end
    end
    steps_left = steps_left - 1
  end
end

-- A time for a notice: whole, not early, and 0 for never.
local function notice_time(at)
  return at and at < NEVER and digits(math.ceil(at)) or "0"
end

-- Returns a notice's last field, the id of the rate in the way, or "" if there is none.
local function obstacle_field(rate_id)
  return rate_id and ',"' .. rate_id .. '"' or ""
end

local function may_have_lapsed(state)
  return state.holders > 0 and (is_sweep_behind or (state.expires or math.huge) <= now)
end

-- Whether a key that was just reviewed may still count tickets that a larger budget would have removed.
local function is_unsettled(state)
  local is_overdue = (state.due or math.huge) <= now or (state.expires or math.huge) <= now
  return is_overdue or (is_sweep_behind and state.holders + state.waiting > 1)
end

local recount = lazily(function()
  -- Checks a key's holders against the index.
  -- Version 0.1 could be aborted half-way through a sweep, which left holders that no sweep would ever find.

  return function(state)
    -- Version 0.2 reads both fields, and with these values it does not recount again.
    state.recount_at, state.is_in_doubt = NEVER, nil
    local places, holders, used = members("h" .. state.id, 2 * MOST_TO_RECOUNT), 0, 0
    steps_left = steps_left - #places
    for _, place in ipairs(places) do
      local name = holder_name(place)
      local ticket = read("t" .. name)
      if not ticket or ticket.place ~= place then
        -- An aborted grant changed the index but not the ticket, so restore the place that the ticket records.
        index[place] = false
        if ticket then
          index[ticket.place] = true
          find_head(state)
        end
      elseif is_alive(owner_of(name)) then
        holders, used = holders + 1, used + terms_of(ticket.terms).weight
      else
        schedule(leases_key, owner_of(name), now)
        reap(state, name, ticket)
      end
    end
    state.holders, state.used, state.expires = holders, used, holders > 0 and state.expires or nil
  end
end)

-- Only a key that an earlier version made needs a recount, and only once. It is put off while the key has too many
-- holders.
local function is_recount_due(state)
  return state.recount_at ~= NEVER and state.holders <= MOST_TO_RECOUNT
end

-- After a change to a key: drops lapsed holders, admits waiters, and tells the head when to recheck, as nobody polls.
local function review(state, is_early)
  if is_recount_due(state) and steps_left > 0 then
    recount()(state)
    is_early = false
  end
  if may_have_lapsed(state) then
    drop_lapsed_holders(state)
  end
  if not is_early then
    admit(state)
  end
  -- If the budget put off a recount, have the head recheck at once.
  local recheck_at = state.head and (is_recount_due(state) and now or state.due or state.expires)
  if recheck_at then
    if recheck_at == state.due and recheck_at - booking_lead_of(state.head) > now then
      recheck_at = recheck_at - booking_lead_of(state.head)
    end
    local times = "," .. notice_time(math.min(recheck_at, state.expires or recheck_at)) .. "," .. notice_time(state.due) .. obstacle_field(state.obstacle)
    if state.told ~= state.head .. times then
      state.told = state.head .. times
      notify_ticket(state.head, "due", times)
    end
  else
    state.told = nil
  end
end
