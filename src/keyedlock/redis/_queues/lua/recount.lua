-- Checks a key's holders against the index.
-- Version 0.1 could be aborted half-way through a sweep, which left holders that no sweep would ever find.

return function(state)
  state.recount_at, state.is_in_doubt = NEVER, nil -- Both are fields of version 0.2, which then recounts no more.
  local places, holders, used = members("h" .. state.id, 2 * MOST_TO_RECOUNT), 0, 0
  steps_left = steps_left - #places
  for _, place in ipairs(places) do
    local name = holder_name(place)
    local ticket = read("t" .. name)
    if not ticket or ticket.place ~= place then
      -- A grant that reached only the index. Its ticket goes back to where its record says that it is.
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
