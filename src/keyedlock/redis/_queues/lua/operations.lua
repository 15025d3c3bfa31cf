-- The operations of a batch. Each is its name, a number, a key's text, and its one argument. Those besides `enter` and
-- `leave` have an array of arguments there.
-- The number, a string, identifies the ticket or the operation within the caller's session.

local operations = {}

function operations.enter(number, key, reference)
  local state, name = open_key_if_room(key), me .. ":" .. number
  -- The nils presize the table, for speed.
  local ticket = { key = key, terms = text_at(reference), place = nil, token = nil, at = nil }
  local is_idle = state.holders == 0 and state.waiting == 0
  if is_idle and state.live then
    state.live = nil
  elseif not is_idle and type(reference) == "table" and learn_limits(state, reference) and state.head then
    review(state)
  end
  local terms, never_fits = apply_live(state, ticket)
  if never_fits then
    return notify_ticket(name, "unfit", "")
  elseif ticket.is_rejudged then
    rates().learn_calendars(terms_of(text_at(reference)))
  end
  local seems_full = terms.slots and state.used + terms.weight > terms.slots
  if seems_full and is_sweep_stuck then
    drop_lapsed_holders(state) -- Raises if the unreadable session holds this key, so that nobody waits for ever.
    review(state)
  elseif (state.due and state.due <= now) or may_have_lapsed(state) or (seems_full and is_recount_due(state)) then
    review(state)
  end
  local is_first = not state.head or terms.priority < state.priority
  local has_room = not terms.slots or state.used + terms.weight <= terms.slots
  if is_recovering and terms.slots and has_room and not terms.is_job_id and recovery().recheck_at() then
    notify_ticket(name, "recovering", "," .. digits(recovery().recheck_at()))
    if not terms.wait then
      return
    end
    has_room = false
  end
  -- If the head is waiting for a rate, its due time serves as this ticket's `retry_after`.
  local ready, obstacle, _ = state.due, state.obstacle, nil
  if is_first or not terms.wait or not ready then
    ready, _, obstacle = ready_at(state, terms, not (is_first and has_room))
  end
  local is_admitted = is_first and has_room and ready <= now
  if is_admitted or terms.wait then
    index["o" .. name] = true
    write("t" .. name, ticket)
  end
  if is_admitted then
    grant(state, name, ticket, terms, now)
    waiting = waiting - 1
  elseif not terms.wait and (is_unsettled(state) or (is_log_behind and terms.rates[1])) then
    notify_ticket(name, "again", "")
  else
    if (state.due or 0) > ready then
      ready, obstacle = state.due, state.obstacle
    end
    notify_ticket(name, "blocked", "," .. notice_time(ready) .. obstacle_field(obstacle))
    if terms.wait then
      add_waiter(state, name, ticket, terms)
    end
  end
  if is_first and state.head and (is_admitted or terms.wait) then
    review(state)
  end
end

function operations.leave(number, key, has_started)
  local name = me .. ":" .. number
  local ticket = read("t" .. name)
  if not ticket then
    return
  end
  local state = open_key(key)
  local affects_head = ticket.token or state.head == name
  remove(state, name, ticket)
  if ticket.token and not has_started then
    rates().refund(state, terms_of(ticket.terms), ticket)
  end
  if affects_head and (state.head or state.due) then
    review(state)
  end
end

-- The operations besides `enter` and `leave`. Most batches have none, so they are defined on first use.
local other_operations = lazily(function()
  local others = {}

  -- Rechecks a key at the time that a "due" notice gave. `lead` is how far ahead to book the caller's waiters, in µs.
  function others.look(_, key, lead)
    local state = open_key(key)
    session.lead = lead > 0 and lead or nil
    state.told = nil -- The caller's timer has fired, so tell it the next time even if that is unchanged.
    review(state, state.due and state.due - lead > now and not may_have_lapsed(state))
  end

  -- Supplies new bounds of the quotas' periods, for a waiter whose own bounds have all passed.
  function others.calendar(_, _, reference)
    rates().learn_calendars(terms_of(text_at(reference)))
  end

  -- `admitted_terms` is the terms that the ticket was admitted under, if live limits replaced its own.
  function others.settle(_, key, reference, cost, token, drawn_at, admitted_terms)
    local state, terms = open_key(key), terms_of(admitted_terms or text_at(reference))
    others.calendar(nil, nil, reference)
    rates().settle(state, terms, cost, drawn_at)
    if state.learnt then
      learning().settle(state.learnt, terms, token, cost)
    end
    review(state)
  end

  function others.refresh(_, key, reference)
    local state = open_key(key)
    learn_limits(state, reference)
    review(state)
  end

  local function slowed_field(state)
    return string.format(",%.17g", state.learnt and learning().slowed(state.learnt) or 0)
  end

  -- Answers with how far the key is slowed, and for each rate with what is left and the µs until it is whole again or
  -- null. An empty answer means to ask again.
  function others.usage(number, key, reference)
    is_log_behind = false
    local state = open_key(key)
    local usage = slowed_field(state) .. rates().allowances(state, terms_of(text_at(reference)))
    notify(me, ',["answer","' .. number .. '"' .. (is_log_behind and "" or usage) .. "]")
  end

  -- Answers with how far the key is now slowed, if this slowed it.
  function others.back_off(number, key, reference, token, pause, admitted_terms)
    local state, terms = open_key(key), terms_of(admitted_terms or text_at(reference))
    if pause > 0 then
      state.paused = math.max(state.paused or 0, now + pause)
    end
    state.learnt = state.learnt or {}
    if learning().back_off(state.learnt, terms, token, latest_token(), state.used, pause) then
      notify(me, ',["answer","' .. number .. '"' .. slowed_field(state) .. "]")
    end
    review(state)
  end

  local function admitted_since(state, ticket, per_call)
    local tally = state.tally
    -- A holder with no counts came before all that were counted, unless version 0.2 admitted it.
    local calls = tally and ticket and ticket.at and (ticket.calls or ticket.at <= tally[3] and 0)
    return calls and math.max(0, per_call and tally[1] - calls or tally[2] - (ticket.spent or calls)) or 0
  end

  function others.observe(_, key, number, token, remaining, resets_in, per_call, refill)
    local state = open_key(key)
    local left = remaining - admitted_since(state, read("t" .. me .. ":" .. number), per_call)
    local observation = { left = left, at = now, ends_at = now + resets_in, token = token, refill = refill / 1000000 }
    state.learnt = state.learnt or {}
    learning().observe(state.learnt, per_call and "calls" or "cost", observation)
    unschedule(state)
    review(state)
  end

  function others.reset(_, key, rate_ids)
    local state = open_key(key)
    rates().reset(state, rate_ids)
    state.paused, state.learnt = nil, nil
    unschedule(state)
    review(state)
  end

  function others.resume(_, key)
    local state = open_key(key)
    state.paused = nil
    if state.learnt then
      learning().resume(state.learnt)
    end
    unschedule(state)
    review(state)
  end

  -- Takes back a grant that came too late to use. The ticket is requeued ahead of all that were never granted.
  function others.give_back(_, key, number)
    local name = me .. ":" .. number
    local ticket = read("t" .. name)
    if not (ticket and ticket.token) then
      return
    end
    local state, terms = open_key(key), terms_of(ticket.terms)
    remove(state, name, ticket)
    rates().refund(state, terms, ticket)
    ticket.since = ticket.since or now
    ticket.serial = ticket.serial or string.format("!%011x", ticket.token % 2 ^ 44)
    ticket.token, ticket.at, ticket.place = nil, nil, "q" .. state.id .. terms.rank .. ticket.serial .. name
    index[ticket.place], index["o" .. name], state.waiting, state.told = true, true, state.waiting + 1, nil
    write("t" .. name, ticket)
    find_head(state)
    review(state)
  end

  -- Removes a waiter whose timeout is too near for a grant to reach it, unless it is already granted.
  function others.withdraw(_, key, number)
    local ticket = read("t" .. me .. ":" .. number)
    if ticket and not ticket.token then
      operations.leave(number, key, false)
    end
  end

  -- Refunds a ticket of the caller's, from this session or an earlier one, that was lost and never started.
  -- Idempotent, as it takes the charge with it.
  function others.refund(_, key, session_id, number)
    local state, name = open_key(key), session_id .. ":" .. number
    if read("t" .. name) then
      take_away(state, name, read("t" .. name))
    end
    charges().refund(state, name)
    review(state)
  end

  local MOST_TO_SCAN, LONGEST_LEAD = 1000, 1000000
  local last_starts = {}

  -- When the last grant across a slow link is due in its process, or 0 if there is none. Only the holders tell, as
  -- version 0.2 books too. A lead is two round trips, and a start is late by less than one.
  local function last_start(state)
    if state.holders > MOST_TO_SCAN then
      return now + LONGEST_LEAD * 1.5
    end
    local last = 0
    for _, place in ipairs(state.holders > 0 and members("h" .. state.id, MOST_TO_SCAN) or {}) do
      local name = holder_name(place)
      local ticket, lead = read("t" .. name), booking_lead_of(name)
      if ticket and ticket.at and (lead > 0 or ticket.at > now) then
        last = math.max(last, ticket.at + math.floor(lead / 2))
      end
    end
    return last
  end

  -- Answers with `last_start`. A batch finds that once for a key, as many holders may back off together.
  function others.pause(number, key, duration)
    local state = open_key(key)
    state.paused = math.max(state.paused or 0, now + duration)
    review(state)
    last_starts[key] = last_starts[key] or last_start(state)
    notify(me, ',["answer","' .. number .. '",' .. digits(last_starts[key]) .. "]")
  end

  function others.add(_, key, reference, amount)
    local state = open_key(key)
    rates().add(state, terms_of(text_at(reference)), amount)
    review(state)
  end

  function others.add_once(_, key, reference, amount, digest)
    if not added_ids().has(digest) then
      local state = open_key(key)
      rates().add(state, terms_of(text_at(reference)), amount)
      added_ids().add(digest) -- Before the review, which may raise though the amount is added.
      review(state)
    end
  end

  local holder_reads_left = 1000

  -- Answers with the number waiting, a page of holders, where the next page starts if there may be one, and the
  -- µs that the head has waited. An empty answer means to ask again.
  function others.status(number, key, after)
    local state, holders = open_key(key), {}
    review(state)
    if is_unsettled(state) then
      return notify(me, ',["answer","' .. number .. '"]')
    end
    local limit = math.max(8, holder_reads_left)
    local places = state.holders > 0 and members("h" .. state.id, limit, after and "h" .. state.id .. after) or {}
    holder_reads_left = holder_reads_left - #places
    for i, place in ipairs(places) do
      local ticket = read("t" .. holder_name(place))
      holders[i] = describe_holder(holder_name(place), ticket, "," .. (terms_of(ticket.terms).label or "null"))
    end
    local cursor = #places == limit and cjson.encode(string.sub(places[limit], 14)) or "false"
    local since = state.head and read("t" .. state.head).since
    local waited = since and digits(math.max(0, now - since)) or "null"
    notify(me, string.format(',["answer","%s",%d,[%s],%s,%s]', number, state.waiting, table.concat(holders, ","), cursor, waited))
  end

  -- An operator's release of the hold with that token. Unless `is_forced`, its holder is only told. Answers with the
  -- µs within which that must know, or false if it was not found, and where to search on.
  function others.evict(number, key, token, after, is_forced)
    local state, knows_within = open_key(key), false
    local places = members("h" .. state.id, 1000, after and "h" .. state.id .. after)
    for _, place in ipairs(places) do
      local name = holder_name(place)
      if read("t" .. name).token == token then
        local holder = owner_of(name)
        knows_within = is_alive(holder) and digits(read("s" .. holder).expires - now) or "0"
        notify_ticket(name, "evicted", "")
        if is_forced then
          take_away(state, name, read("t" .. name))
          review(state)
        end
        break
      end
    end
    local cursor = not knows_within and #places == 1000 and cjson.encode(string.sub(places[1000], 14)) or "false"
    notify(me, string.format(',["answer","%s",%s,%s]', number, tostring(knows_within), cursor))
  end

  -- The caller has no tickets and will send no more batches, so a promoted replica need not wait for it.
  function others.close()
    session.ended = true
  end

  -- The caller has given up on an earlier session of its own, so nobody need wait for that lease to run out.
  function others.abandon(_, _, session_id)
    if is_recovering then
      recovery().note_report(session_id)
    end
    local session = read("s" .. session_id)
    if session then
      session.ended = true
      write("s" .. session_id, session)
      schedule(leases_key, session_id, now)
      sweeper()(0)
      is_sweep_behind = is_sweep_behind or shard.sweep_at <= now
    end
  end

  return others
end)
