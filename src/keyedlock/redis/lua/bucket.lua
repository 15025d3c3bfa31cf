-- A Bucket's meter: how far it was from full (`owed`, in units of cost) at one instant (`at`).

local bucket = {}

function bucket.new()
  return { owed = 0, at = 0, last_full = 0 }
end

function bucket.ready_at(meter, rate, cost)
  return meter.at + (meter.owed - (rate.burst - cost)) * rate.per / rate.n
end

function bucket.fresh_at(meter, rate)
  return meter.at + meter.owed * rate.per / rate.n
end

function bucket.draw(meter, rate, cost, due)
  due = math.max(due, meter.at)
  if due >= bucket.fresh_at(meter, rate) then
    meter.owed, meter.last_full = cost, due
  else
    meter.owed = meter.owed + (cost - (due - meter.at) * rate.n / rate.per)
  end
  meter.at = due
end

-- A bucket that has been full since then has forgotten the draw; a refund would be a second burst.
function bucket.refund(meter, _, amount, drawn_at)
  if drawn_at >= meter.last_full then
    meter.owed = math.max(0, meter.owed - amount)
  end
end
