// Calls an exported RMS norm from C++, with no Python in the process.
//
//   c++ -std=c++17 caller.cc -o caller $(tvm-ffi-config --cxxflags --ldflags --libs) \
//       -Wl,-rpath,$(tvm-ffi-config --libdir)
//   ./caller ./norm.so 3 64

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <iostream>
#include <numeric>
#include <string>
#include <vector>

// A view of contiguous floats on the CPU. For a GPU, the device is {kDLCUDA, its number}.
DLTensor view(std::vector<float>& data, std::vector<int64_t>& shape) {
  return {data.data(), {kDLCPU, 0}, int(shape.size()), {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
}

int main(int count, char** words) {
  if (count != 4) {
    std::cerr << "usage: caller LIBRARY ROWS COLUMNS\n";
    return 2;
  }
  int64_t rows = std::stol(words[2]), columns = std::stol(words[3]);
  std::vector<int64_t> matrix{rows, columns}, row{columns};
  std::vector<float> x(rows * columns), w(columns, 2.0f), y(rows * columns);
  std::iota(x.begin(), x.end(), 0.0f);
  DLTensor x_view = view(x, matrix), w_view = view(w, row), y_view = view(y, matrix);

  try {
    tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile(words[1]);
    tvm::ffi::Function norm = library->GetFunction("norm").value();
    norm(&x_view, &w_view, &y_view);  // the inputs, then the outputs
  } catch (const tvm::ffi::Error& error) {
    std::cerr << error.message() << '\n';
    return 1;
  }
  for (float value : y) std::cout << value << '\n';
}
