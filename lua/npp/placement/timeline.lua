-- A schedule played through with given durations: how long a step takes, and how many micro-batches
-- each stage holds meanwhile.
local schedules = require "npp.schedules"

---@class npp.Timeline
---@field in_flight integer[] the most micro-batches between each stage's forward and backward part
---@field actions integer
---@field private stages integer
---@field private segments integer[] of each action, in an order that respects every dependency
---@field private batches integer[]
---@field private devices string[]
local Timeline = {}
Timeline.__index = Timeline

---@param schedule npp.Schedule
---@param shape npp.StepShape
---@return npp.Timeline
function Timeline.new(schedule, shape)
  local stages = #shape.devices
  local self = { stages = stages, segments = {}, batches = {}, devices = {}, in_flight = {} }
  local queues, queue_of, held = {}, {}, {}
  for _, action in ipairs(schedules.actions(schedule, shape)) do
    local stage = action[2]
    local device = shape.devices[stage]
    if not queue_of[device] then
      queue_of[device] = { device = device, next = 1 }
      table.insert(queues, queue_of[device])
    end
    table.insert(queue_of[device], action)
    held[stage] = (held[stage] or 0) + (action[1] == "forward" and 1 or -1)
    self.in_flight[stage] =
      math.max(self.in_flight[stage] or 1, shape.backward and held[stage] or 1)
  end

  local reached, count = {}, 0 -- the last segment of each micro-batch so far
  repeat
    local before = count
    for _, queue in ipairs(queues) do
      while queue[queue.next] do
        local phase, stage, batch = table.unpack(queue[queue.next])
        local segment = phase == "forward" and stage or 2 * stages + 1 - stage
        if (reached[batch] or 0) + 1 < segment then
          break
        end
        count, reached[batch], queue.next = count + 1, segment, queue.next + 1
        self.segments[count], self.batches[count], self.devices[count] =
          segment, batch, queue.device
      end
    end
  until count == before
  self.actions = count
  return setmetatable(self, Timeline)
end

---@param durations number[] of each segment: the stages' forward parts, then back, last stage first
---@param delay number from the end of a segment until the next can start
---@param scales? number[] of each micro-batch's durations
---@return number seconds
function Timeline:seconds(durations, delay, scales)
  local segments, batches, devices = self.segments, self.batches, self.devices
  local free, ready, last = {}, {}, 0
  for i = 1, self.actions do
    local batch, device, segment = batches[i], devices[i], segments[i]
    local time, arrival = free[device] or 0, ready[batch] or 0
    time = (arrival > time and arrival or time)
      + durations[segment] * (scales and scales[batch] or 1)
    free[device], ready[batch] = time, segment == self.stages and time or time + delay
    last = time > last and time or last
  end
  return last
end

return Timeline
