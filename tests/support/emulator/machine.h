// What the machine offers to kernels. It needs no other header, so that they compile quickly.

namespace machine {

struct Index { unsigned x, y, z; };
struct Place { Index thread, block, threads, blocks; unsigned lane; };
union Argument { void* pointer; long long integer; double real; };

// It converts to any type of pointer.
struct Pointer {
  void* address;
  template <class T> operator T*() const { return (T*)address; }
};

extern Place place;  // of the thread that is running
extern unsigned char shared[];

[[noreturn]] void fail(const char* format, ...);

// Waits for the whole block, and counts the threads that voted yes.
int barrier(int vote);
// Waits for the lanes in `mask`, and gives each one's value. Any other lane's is junk.
const unsigned long long* exchange(unsigned mask, unsigned long long value);

// An asynchronous copy leaves junk in its destination until it is waited for.
void copy(unsigned offset, const void* from, int bytes);
void commit();
void wait(int pending);

// Floats with so many bits of exponent and of fraction. Ties round to even.
unsigned narrowed(float x, int exponent, int fraction);
float widened(unsigned bits, int exponent, int fraction);
double inverse_erfc(double x);

}  // namespace machine
