#!lua flags=no-writes
-- One job: {state, jobs ahead, final tokens, attempt, worker, its last event's id, unread commands}.
local job = read_job(args.rid, 'state', 'entry', 'place', 'unread', 'final', 'attempt', 'worker')
local unread = redis.call('XLEN', COMMANDS)

local function ahead_in_lanes()
  if job.place == 'closing' then return 0 end
  local ahead = redis.call('ZRANK', key('lane', job.place), order_of(job.entry) .. job.rid) or 0
  for _, lane in ipairs(LANES) do
    if lane == job.place then break end
    ahead = ahead + redis.call('ZCARD', key('lane', lane))
  end
  return ahead
end

local state, ahead, last = job.state or 'unknown', 0, nil
if state == 'waiting' then
  state, ahead = 'queued', ahead_in_lanes()
elseif state == 'submitted' and read_command(job.entry) then
  state, ahead = 'queued', count_waiting() + math.min(job.unread, unread - 1)
elseif state == 'submitted' then
  state = 'unknown'
elseif ENDED[state] then
  last = redis.call('XREVRANGE', key('reply', job.rid), '+', '-', 'COUNT', 1)[1]
end
return {
  state, ahead, tonumber(job.final) or 0, tonumber(job.attempt) or 0, job.worker or false,
  last and last[1] or false, unread,
}
