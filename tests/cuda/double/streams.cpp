/* Streams, the order that events give their tasks, and the simulated clock.
 *
 * A task starts when its stream, its events and the thread that issued it allow. A thread's time
 * moves only when it waits for a GPU, and it resumes no earlier than when nothing was last in
 * flight. So the clock shows the stalls that a program's structure causes, whatever the real
 * machine's load.
 *
 * NPP_DOUBLE_PATIENCE is how many real seconds a blocked wait lasts before it counts as a hang. */
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <utility>

#include "machine.h"

namespace sim {
namespace {

Knowledge &host_knowledge = *new Knowledge;
std::deque<Stream> &streams = *new std::deque<Stream>;
std::condition_variable &unblocked = *new std::condition_variable;
const char *latest_obstacle = "";
double idle_time = 0; /* when nothing was last in flight */
thread_local double thread_time = 0;
thread_local bool resuming = true; /* has issued nothing since it last waited */

bool knows(const Knowledge &knowledge, size_t stream, uint64_t position) {
    return stream < knowledge.size() && knowledge[stream] >= position;
}

std::chrono::duration<double> patience() {
    const char *seconds = getenv("NPP_DOUBLE_PATIENCE");
    return std::chrono::duration<double>(seconds ? strtod(seconds, nullptr) : 30);
}

void start_kernel(Stream &stream, double seconds, const std::function<void()> &work) {
    if (stream.capture) {
        return capture_work(stream, [=](Stream &self) { start_kernel(self, seconds, work); });
    }
    Gpu &gpu = gpus()[stream.device];
    gpu.launches++;
    issue(stream, seconds, [&gpu, seconds, work] {
        gpu.busy_seconds += seconds;
        gpu.crashed = gpu.strikes(CRASHED_KERNEL);
        if (!gpu.crashed) {
            work();
        }
    });
}

} // namespace

void learn(Knowledge &knowledge, const Knowledge &news) {
    knowledge.resize(std::max(knowledge.size(), news.size()));
    for (size_t i = 0; i < news.size(); i++) {
        knowledge[i] = std::max(knowledge[i], news[i]);
    }
}

Stream &new_stream(int device) {
    streams.push_back({streams.size(), device});
    streams.back().knowledge.resize(streams.size());
    return streams.back();
}

Stream &live_stream(cudaStream_t handle) {
    SIM_REQUIRE(handle, "work on the default stream is not ordered with non-blocking streams");
    Stream &stream = *(Stream *)handle;
    SIM_REQUIRE(!stream.destroyed, "a destroyed stream is used");
    return stream;
}

Stream &own_stream(cudaStream_t handle, const char *what) {
    Stream &stream = live_stream(handle);
    SIM_REQUIRE(stream.device == current_device(),
                "%s is given a stream of device %d while device %d is current", what, stream.device,
                current_device());
    return stream;
}

bool host_has_seen(size_t stream, uint64_t position) {
    return knows(host_knowledge, stream, position);
}

bool is_ordered(const Stream &stream, size_t other, uint64_t position) {
    return knows(stream.knowledge, other, position) || host_has_seen(other, position);
}

void issue_task(Stream &stream, std::function<bool(Stream &)> run) {
    if (stream.capture) {
        return capture_work(stream, [run](Stream &self) { issue_task(self, run); });
    }
    if (std::exchange(resuming, false)) {
        thread_time = std::max(thread_time, idle_time);
    }
    stream.tasks.push_back({std::move(run), thread_time});
    stream.knowledge[stream.number] = ++stream.issued;
}

void issue(Stream &stream, double seconds, std::function<void()> work) {
    issue_task(stream, [seconds, work = std::move(work)](Stream &self) {
        if (!gpus()[self.device].crashed && !is_dry()) {
            work();
        }
        self.time += seconds;
        return true;
    });
}

cudaError_t issue_kernel(Stream &stream, double seconds, const std::function<void()> &work) {
    Gpu &gpu = current_gpu();
    if (gpu.crashed) {
        return status_of(gpu);
    }
    if (gpu.strikes(REFUSED_LAUNCH)) {
        return fail(cudaErrorLaunchOutOfResources);
    }
    gpu.host_launches += !stream.capture;
    start_kernel(stream, seconds, work);
    return cudaSuccess;
}

std::shared_ptr<Moment> record(Stream &stream) {
    auto moment = std::make_shared<Moment>();
    issue_task(stream, [moment](Stream &self) {
        moment->time = self.time;
        return true;
    });
    *moment = {&stream, stream.issued, stream.knowledge};
    return moment;
}

void wait(Stream &stream, const std::shared_ptr<Moment> &moment) {
    issue_task(stream, [moment](Stream &self) {
        if (!advance(*moment->stream, moment->position)) {
            return false;
        }
        self.time = std::max(self.time, moment->time);
        return true;
    });
    learn(stream.knowledge, moment->knowledge);
}

bool advance(Stream &stream, uint64_t position) {
    if (stream.done >= position) {
        return true;
    }
    if (stream.advancing) {
        return blocked_by("sends and receives that wait for each other in a circle");
    }
    stream.advancing = true;
    while (stream.done < position) {
        Task &task = stream.tasks.front();
        stream.time = std::max(stream.time, task.issued);
        if (!task.run(stream)) {
            break;
        }
        stream.tasks.pop_front();
        stream.done++;
    }
    stream.advancing = false;
    return stream.done >= position;
}

bool blocked_by(const char *obstacle) {
    latest_obstacle = obstacle;
    return false;
}

void notify_blocked() {
    unblocked.notify_all();
}

void host_wait(Call &call, const Moment &moment) {
    gpus()[moment.stream->device].host_waits++;
    bool passed = unblocked.wait_for(call, patience(),
                                     [&] { return advance(*moment.stream, moment.position); });
    SIM_REQUIRE(passed, "hang: device %d waits for %s", moment.stream->device, latest_obstacle);
    learn(host_knowledge, moment.knowledge);
    thread_time = std::max(thread_time, moment.time);
    resuming = true;
    if (!has_work_in_flight()) {
        idle_time = latest_time();
    }
}

/* By index: other threads may add streams while this one is blocked. */
void host_wait_device(Call &call, int device) {
    for (size_t i = 0; i < streams.size(); i++) {
        SIM_REQUIRE(streams[i].device != device || !streams[i].capture,
                    "the host waits for a GPU on which a stream is capturing");
        if (streams[i].device == device && !host_has_seen(i, streams[i].issued)) {
            host_wait(call, *record(streams[i]));
        }
    }
}

bool has_work_in_flight() {
    return std::any_of(streams.begin(), streams.end(),
                       [](const Stream &each) { return !each.tasks.empty(); });
}

double latest_time() {
    double time = 0;
    for (const Stream &stream : streams) {
        time = std::max(time, stream.time);
    }
    return time;
}

} // namespace sim
