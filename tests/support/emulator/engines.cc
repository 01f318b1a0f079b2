// Hopper's barriers, copy engine and tensor cores. A load lands at once, while stores and products
// are put off until they are waited for. So each meets whatever it could have raced with.

#include <cstring>

#include "machine.h"

namespace machine {
namespace {

struct Barrier { int bytes; unsigned char arrivals, pending, phase; };
struct Store { unsigned tile; TensorMap map; Corner corner; };

unsigned swizzled(unsigned address, unsigned swizzle) {
  return swizzle ? address ^ (address >> 7) % (swizzle / 16) << 4 : address;
}

// Calls `move` with each element of the box in shared memory, and its place in the tensor or null.
template <class Move> void each(unsigned tile, const TensorMap& map, Corner corner, Move move) {
  if (tile % 128) fail("a bulk copy's tile is not aligned");
  unsigned count = 1;
  for (unsigned axis = 0; axis < map.rank; axis++) count *= map.box[axis];
  for (unsigned n = 0; n < count; n++) {
    char* far = map.start;
    for (unsigned axis = 0, rest = n; axis < map.rank && far; rest /= map.box[axis++]) {
      unsigned long long at = corner.at[axis] + rest % map.box[axis];
      far = at < map.shape[axis] ? far + at * map.strides[axis] : nullptr;
    }
    unsigned char* near = shared + swizzled((tile & OWN) + n * map.itemsize, map.swizzle);
    access(near, map.itemsize, "copies");
    if (far) access(far, map.itemsize, "copies");
    move(near, far);
  }
}

float element(const Product& product, int side, unsigned place, unsigned step) {
  unsigned long long descriptor = product.descriptors[side];
  unsigned start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
  unsigned stride = (descriptor >> 32 & 0x3FFF) << 4, swizzle = 256 >> (descriptor >> 62);
  unsigned along = 2 * (product.transposed[side] ? place : step);
  unsigned line = product.transposed[side] ? step : place;
  unsigned offset = along % swizzle + along / swizzle * leading;
  offset += line % 8 * swizzle + line / 8 * stride;
  unsigned word = product.quad[step % 8 / 2][step / 8 * 2 + place % 16 / 8];
  unsigned bits = product.is_held && !side
                      ? word >> step % 2 * 16 & 0xFFFF
                      : *(unsigned short*)(shared + swizzled(start + offset, swizzle) % (256 << 10));
  if (!product.is_bfloat16) return widened(bits, 5, 10);
  float value;
  bits <<= 16;
  memcpy(&value, &bits, 4);
  return value;
}

}  // namespace

void initialise(unsigned barrier, int arrivals) {
  *(Barrier*)(shared + (barrier & OWN)) = {0, (unsigned char)arrivals, (unsigned char)arrivals, 0};
}

void signal(unsigned barrier, int arrivals, int bytes) {
  Barrier& b = *(Barrier*)(shared + (barrier & OWN));
  if (b.pending < arrivals) fail("too many threads arrive at a barrier");
  b.pending -= arrivals, b.bytes += bytes;
  if (!b.pending && !b.bytes) b.pending = b.arrivals, b.phase ^= 1;
  progress();
  if (arrivals) poll();
}

void await(unsigned barrier, int parity) {
  while (((Barrier*)(shared + (barrier & OWN)))->phase == parity) poll();
  progress();
}

// With a mask of several blocks, it also does the others' parts.
void bulk_load(unsigned tile, const TensorMap* map, Corner corner, unsigned barrier, unsigned mask) {
  int sharers = __builtin_popcount(mask), axis = map->rank - 1, bytes = map->itemsize;
  while (map->box[axis] == 1) axis--;
  for (unsigned n = 0; n < map->rank; n++) bytes *= map->box[n];
  for (int block = 0; block < sharers; block++) {
    int apart = block - place.block.x % sharers;
    Corner theirs = corner;
    theirs.at[axis] += apart * map->box[axis];
    each(tile + apart * bytes, *map, theirs, [&](void* near, void* far) {
      far ? memcpy(near, far, map->itemsize) : memset(near, 0, map->itemsize);
    });
    signal(barrier, 0, -bytes);
  }
}

void bulk_store(unsigned tile, const TensorMap* map, Corner corner) {
  Store store{tile, *map, corner};
  auto work = [](const void* given) {
    const Store& s = *(const Store*)given;
    each(s.tile, s.map, s.corner, [&](void* near, void* far) {
      if (far) memcpy(far, near, s.map.itemsize);
    });
  };
  start(STORES, work, &store, sizeof store);
}

void multiply(Product product) {
  Index t = place.thread, size = place.threads;
  product.thread = (t.x + size.x * (t.y + size.y * t.z)) % 128;
  for (int n = 0; n < 4 * product.is_held; n++) {
    const unsigned long long* words = exchange(~0u, product.fragment[n]);
    for (int lane = 0; lane < 4; lane++) product.quad[lane][n] = words[place.lane / 4 * 4 + lane];
  }
  auto work = [](const void* given) {
    const Product& p = *(const Product*)given;
    for (int n = 0; n < p.columns / 2; n++) {
      unsigned row = p.thread / 32 * 16 + n / 2 % 2 * 8 + p.thread % 32 / 4;
      unsigned column = n / 4 * 8 + p.thread % 4 * 2 + n % 2;
      for (int k = 0; k < 16; k++) p.sums[n] += element(p, 0, row, k) * element(p, 1, column, k);
    }
  };
  start(PRODUCTS, work, &product, sizeof product);
}

}  // namespace machine
