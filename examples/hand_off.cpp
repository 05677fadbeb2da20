// One process uploads numbers into shared GPU memory, and another reads them, with the CUDA runtime API.
#include <cuda_runtime.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cuev/cuev.hpp>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

using namespace std::chrono_literals;

constexpr std::size_t kCount = 1 << 20;
constexpr std::size_t kBytes = kCount * sizeof(int);

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  return stream;
}

void produce(const cuev::SharedBuffer& memory, const cuev::SharedEvent& ready) {
  cudaStream_t stream = new_stream();
  cuev::PinnedAllocator pinned;
  auto* numbers = static_cast<int*>(pinned.allocate(kBytes));
  std::iota(numbers, numbers + kCount, 0);
  check(cudaMemcpyAsync(memory.data(), numbers, kBytes, cudaMemcpyHostToDevice, stream));
  pinned.record_stream(numbers, stream);
  pinned.deallocate(numbers);  // not reused until the copy is done
  ready.record(stream);        // a normal exit waits for this
}

void consume(const cuev::SharedBuffer& memory, const cuev::SharedEvent& ready) {
  cudaStream_t stream = new_stream();
  cuev::PinnedAllocator pinned;
  std::pmr::vector<int> numbers(kCount, pinned.resource());
  const cuev::Event start({.timing = true});
  const cuev::Event end({.timing = true});
  const void* source = memory.data();

  ready.block(stream, cuev::Ticket{1}, 30s);  // may come before the record
  start.record(stream);
  check(cudaMemcpyAsync(numbers.data(), source, kBytes, cudaMemcpyDeviceToHost, stream));
  end.record(stream);
  ready.synchronize(cuev::Ticket{1}, 30s);  // throws if the producer died instead
  end.synchronize(30s);
  std::cout << "sum " << std::accumulate(numbers.begin(), numbers.end(), 0LL) << ", read in "
            << (end - start).count() << " ms\n";
}

}  // namespace

int main() try {
  // None of this starts CUDA, so the process can still fork.
  const auto client = cuev::Client::connect();
  const auto gpu = cuev::Device::ordinal(0);
  const auto memory = client.create_buffer(std::nullopt, kBytes, gpu);
  const auto ready = client.create_event(std::nullopt, gpu);

  const pid_t producer = ::fork();
  if (producer < 0) throw std::runtime_error("cannot fork");
  if (producer == 0) {
    produce(memory, ready);
    return 0;
  }
  consume(memory, ready);
  int status = 0;
  ::waitpid(producer, &status, 0);
  return status == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
