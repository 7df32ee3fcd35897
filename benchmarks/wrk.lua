-- Sends the requests in the files 1.http, 2.http and so on, in rotation.
-- A NUL in one stands for a GUID, which is new each time that it is sent.

local requests, sent = {}, 0

function init(arguments)
  for number = 1, tonumber(arguments[1]) do
    local file = assert(io.open(number .. ".http", "rb"))
    local text = file:read("*a")
    file:close()
    local at = text:find("\0", 1, true)
    requests[number] = at and { text:sub(1, at - 1), text:sub(at + 1) } or { text }
  end
end

function request()
  local parts = requests[sent % #requests + 1]
  sent = sent + 1
  if not parts[2] then
    return parts[1]
  end
  return string.format("%s%08x-0000-4000-8000-%012x%s", parts[1], math.random(2 ^ 31), sent, parts[2])
end

function done(summary, latency)
  local e = summary.errors
  local errors = e.status + e.connect + e.read + e.write + e.timeout
  print(summary.requests, summary.duration, latency:percentile(99), errors)
end
