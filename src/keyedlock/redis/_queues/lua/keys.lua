-- Opening and saving a key's record.

-- Whether a window had more expired entries than one call may drop.
local is_log_behind = false
local rates = lazily(function()
  -- include: rates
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

-- When the pause and all the rates allow `terms`; whether a reservoir's refills never will; and the slowest rate's id.
local function ready_at(state, terms, is_estimate)
  if terms.rates[1] then
    return rates().ready_at(state, terms, is_estimate)
  end
  return state.paused or 0, false
end

local function save_key(key, state)
  local fresh = state.paused or 0
  if state.meters then
    fresh = math.max(fresh, rates().save(state))
  end
  local is_idle = state.holders == 0 and state.waiting == 0
  if is_idle then
    state.live = nil
  end
  if fresh > now then
    -- A debt can put this further off than Redis can count.
    fresh = math.min(fresh, NEVER - 1)
    keep_until(fresh)
    if is_idle and not state.scheduled then
      state.scheduled = true
      schedule(idle_key, "k" .. key, fresh)
    end
  elseif is_idle and state.scheduled then
    anchor_idle()
    redis.call("ZREM", idle_key, "k" .. key)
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
