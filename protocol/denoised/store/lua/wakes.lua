-- The stream that tells workers of something to claim or to abort.
local MAX_WAKES = 1000

local wakes = {}

local function add_wake(...)
  redis.call('XADD', key('wake'), 'MAXLEN', '~', MAX_WAKES, '*', ...)
end

-- One entry of a kind is enough, however many jobs a script moves.
local function wake(kind)
  if not wakes[kind] then add_wake('kind', kind) end
  wakes[kind] = true
end
