// What the machine offers to kernels. It needs no other header, so that they compile quickly.

#pragma once

namespace machine {

struct Index { unsigned x, y, z; };
struct Place { Index thread, block, threads, blocks; unsigned lane, rank; };  // rank: in the cluster
union Argument { void* pointer; long long integer; double real; };

// It converts to any type of pointer.
struct Pointer {
  void* address;
  template <class T> operator T*() const { return (T*)address; }
};

extern Place place;  // of the thread that is running
extern unsigned char shared[];
constexpr unsigned OWN = (1 << 24) - 1;  // the bits of a shared address within its block

[[noreturn]] void fail(const char* format, ...);

// Waits for the first `threads`, or else the whole block, and counts those that voted yes.
int barrier(int vote, int threads = 0);
void meet_cluster();
// The same place in the shared memory of a block of the cluster.
void* in_block(void* address, unsigned rank);
// Lets other threads run. Unless `progress` is made meanwhile, the block is deadlocked.
void poll();
void progress();
// Fails unless the bytes are within a tensor, or shared memory.
void access(const void* address, unsigned long bytes, const char* verb);
// Waits for the lanes in `mask`, and gives each one's value. Any other lane's is junk.
const unsigned long long* exchange(unsigned mask, unsigned long long value);

// An asynchronous copy leaves junk in its destination until it is waited for.
void copy(unsigned offset, const void* from, int bytes);
void commit();
void wait(int pending);

// What a thread has started, and is put off until it waits for it.
enum Queue { STORES, PRODUCTS };
void start(Queue queue, void (*work)(const void*), const void* operands, unsigned long bytes);
void close(Queue queue);
void finish(Queue queue, int pending);

// Hopper's engines. Addresses are offsets into shared memory.
struct TensorMap {
  char* start;
  unsigned long long shape[5], strides[5];  // the strides are in bytes
  unsigned box[5], rank, itemsize, swizzle;
};
struct Corner { int at[5]; };
struct Product {
  float* sums;
  int columns, is_bfloat16;
  unsigned long long descriptors[2];
  int transposed[2];
  bool is_held;  // the factor for the rows is in registers
  unsigned fragment[4], thread, quad[4][4];
};
void initialise(unsigned barrier, int arrivals);
void signal(unsigned barrier, int arrivals, int bytes);
void await(unsigned barrier, int parity);
void bulk_load(unsigned tile, const TensorMap* map, Corner corner, unsigned barrier, unsigned mask = 1);
void bulk_store(unsigned tile, const TensorMap* map, Corner corner);
void multiply(Product product);

// Floats with so many bits of exponent and of fraction. Ties round to even.
unsigned narrowed(float x, int exponent, int fraction);
float widened(unsigned bits, int exponent, int fraction);
double inverse_erfc(double x);

}  // namespace machine
