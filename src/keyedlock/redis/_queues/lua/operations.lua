-- What a batch can ask for. Each operation is a JSON array: its name, a number, a key's text, and the rest.
-- The number, a string, is the ticket's in the caller's session, or identifies a question.

local operations = {}

function operations.enter(number, key, reference)
  local state, name = open_key_if_room(key), me .. ":" .. number
  local ticket = { key = key, terms = text_at(reference), place = nil, token = nil, at = nil } -- Sized once, for speed.
  if state.holders == 0 and state.waiting == 0 then
    state.live = nil
  elseif type(reference) == "table" and learn_limits(state, reference) and state.head then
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
    drop_lapsed_holders(state) -- Raises if that session holds this key, so that nobody waits for ever.
    review(state)
  elseif (state.due and state.due <= now) or may_have_lapsed(state) or (seems_full and is_recount_due(state)) then
    review(state)
  end
  local is_first = not state.head or terms.priority < state.priority
  local has_room = not terms.slots or state.used + terms.weight <= terms.slots
  -- Behind a head that waits for a rate, the head's time is estimate enough for `retry_after`.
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
    notify_ticket(name, "blocked", "," .. moment(ready) .. naming(obstacle))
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
