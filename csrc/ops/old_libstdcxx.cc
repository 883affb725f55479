// The op library shares TensorFlow's libstdc++, which is the system's. GCC 11's headers call this function, which older
// systems lack.
#include <new>

namespace std {
void __throw_bad_array_new_length() { throw bad_alloc(); }
}  // namespace std
