#!lua flags=allow-oom
-- Store the results of a round of posts to one webhook, and end its lease.
-- requires webhooks
local MIN_WAIT_MS, MAX_WAIT_MS, GIVE_UP_MS = 1000, 3600000, 86400000
local id, webhook = args.id, key('webhook', args.id)
-- A delivery counts even after the lease has passed to another gateway. A failure does not.
local has_lease = redis.call('HGET', webhook, 'lease') == args.lease

local function give_up(event_id, event)
  remove_event(id, event_id)
  record_failure(id, event)
end

local function retry(event_id, event)
  local age = NOW - event.since
  if age >= GIVE_UP_MS then return give_up(event_id, event) end
  -- Waiting as long as its age doubles the wait each time.
  write_event(id, event_id, event, NOW + math.min(math.max(age, MIN_WAIT_MS), MAX_WAIT_MS))
end

local any_delivered, any_answered, last_error
for _, result in ipairs(args.results) do
  local event = read_event(id, result.event_id)
  any_answered, last_error = any_answered or result.answered, result.error
  if event and not result.error then
    any_delivered = true
    remove_event(id, result.event_id)
    redis.call('HINCRBY', webhook, 'delivered', 1)
  elseif event and has_lease then
    event.attempts, event.error = event.attempts + 1, result.error
    retry(result.event_id, event)
  end
end

if has_lease then
  redis.call('HDEL', webhook, 'lease', 'silent')
  redis.call('HSET', webhook, 'not_before', any_delivered and NOW or NOW + MIN_WAIT_MS)
  if last_error and not any_answered then
    redis.call('HSET', webhook, 'silent', 1)
    -- At one post a round, a long backlog would take far more than a day to be tried.
    for _, event_id in ipairs(events_due(id, NOW - GIVE_UP_MS, 100)) do
      local event = read_event(id, event_id)
      event.error = last_error
      give_up(event_id, event)
    end
  end
end
schedule(id)
