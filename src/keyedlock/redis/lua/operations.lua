-- What a batch can ask for. Each operation is a JSON array: its name, a number, a key's text, and the rest.
-- The number, a string, is the ticket's in the caller's session, or identifies a question.

local operations = {}
local has_waiters = false

function operations.enter(number, key, terms_number)
  local text = ARGV[terms_number]
  local state, terms, name = open_key(key), terms_of(text), me .. ":" .. number
  if (state.due and state.due <= now) or may_have_lapsed(state) then
    review(state)
  end
  local ticket = { key = key, terms = text }
  local is_first = not state.head or terms.priority < state.priority
  local has_room = not terms.slots or state.used + terms.weight <= terms.slots
  -- Behind a head that waits for a rate, the head's time is estimate enough for `retry_after`.
  local ready = not is_first and terms.wait and state.due or ready_at(state, terms)
  local is_admitted = is_first and has_room and ready <= now
  if is_admitted or terms.wait then
    index["o" .. name] = true
    write("t" .. name, ticket)
  end
  if is_admitted then
    grant(state, name, ticket, terms, now)
  else
    notify_ticket(name, "blocked", "," .. moment(math.max(ready, state.due or 0)))
    if terms.wait then
      add_waiter(state, name, ticket, terms)
      has_waiters = true
    end
  end
  if is_first and state.head then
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
    local terms = terms_of(ticket.terms)
    for _, rate in ipairs(terms.rates) do
      kinds[rate.kind].refund(meter_of(state, rate), rate, rate.per_call and 1 or terms.cost, ticket.at)
    end
  end
  if affects_head and (state.head or state.due) then
    review(state)
  end
end

function operations.look(_, key)
  local state = open_key(key)
  state.told = nil -- The caller's timer is spent, so it needs a new one even for the same time.
  review(state)
end

function operations.settle(_, key, terms_number, cost, drawn_at)
  local state, terms = open_key(key), terms_of(ARGV[terms_number])
  for _, rate in ipairs(terms.rates) do
    if cost > terms.cost and not rate.per_call then
      kinds[rate.kind].draw(meter_of(state, rate), rate, cost - terms.cost, now)
    elseif not rate.per_call then
      kinds[rate.kind].refund(meter_of(state, rate), rate, terms.cost - cost, drawn_at)
    end
  end
  review(state)
end

function operations.pause(_, key, duration)
  local state = open_key(key)
  state.paused = math.max(state.paused or 0, now + duration)
  review(state)
end

function operations.add(_, key, terms_number, amount)
  local state = open_key(key)
  for _, rate in ipairs(terms_of(ARGV[terms_number]).rates) do
    if rate.kind == "reservoir" then
      reservoir.draw(meter_of(state, rate), rate, -amount, now)
    end
  end
  review(state)
end

local holder_reads_left = 1000

-- Answers with the number waiting, a page of holders, and where the next page starts if there may be one.
function operations.status(number, key, after)
  local state, holders = open_key(key), {}
  review(state)
  local limit = math.max(8, holder_reads_left)
  local places = state.holders > 0 and members("h" .. state.id, limit, after and "h" .. state.id .. after) or {}
  holder_reads_left = holder_reads_left - #places
  for i, place in ipairs(places) do
    holders[i] = describe_holder(holder_name(place), read("t" .. holder_name(place)))
  end
  local cursor = #places == limit and cjson.encode(string.sub(places[limit], 14)) or "false"
  notify(me, string.format(',["answer","%s",%d,[%s],%s]', number, state.waiting, table.concat(holders, ","), cursor))
end

-- An operator's release of the hold with that token. Answers whether it was found, and where to search on.
function operations.evict(number, key, token, after)
  local state, is_found = open_key(key), false
  local places = members("h" .. state.id, 1000, after and "h" .. state.id .. after)
  for _, place in ipairs(places) do
    local name = holder_name(place)
    if read("t" .. name).token == token then
      is_found = true
      remove(state, name, read("t" .. name))
      notify_ticket(name, "evicted", "")
      review(state)
      break
    end
  end
  local cursor = not is_found and #places == 1000 and cjson.encode(string.sub(places[1000], 14)) or "false"
  notify(me, string.format(',["answer","%s",%s,%s]', number, tostring(is_found), cursor))
end

-- The caller has given up on an earlier session of its own, so nobody need wait for that lease to run out.
function operations.abandon(_, _, session_id)
  local session = read("s" .. session_id)
  if session then
    session.ended = true
    write("s" .. session_id, session)
    schedule(leases_key, session_id, now)
    sweep(0)
    is_sweep_behind = is_sweep_behind or shard.sweep_at <= now
  end
end

-- Does nothing. Its reply shows that all before it was applied.
function operations.flush() end
