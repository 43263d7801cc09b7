add_library(kernels STATIC kernels.cpp device.cpp instruction_set.cpp lazy_buffer.cpp packed_buffer.cpp
                           pages.cpp panels.cpp rounded_cache.cpp support.cpp weight_copies.cpp)
target_include_directories(kernels PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(kernels PUBLIC llama ggml)

# The kernels need x86-64 Linux, the vector extensions of GCC or Clang, and the OpenMP pool that ggml uses.
# Anywhere else the library holds no instruction set, and installing it does nothing.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mavxvnni LLAMALOOP_COMPILER_HAS_AVX_VNNI)
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND OR NOT LLAMALOOP_COMPILER_HAS_AVX_VNNI)
  message(STATUS "The CPU kernels are off: they need OpenMP, and GCC 11 or Clang 12")
  return()
endif()

add_library(kernels-isa OBJECT isa/avx2.cpp isa/avx_vnni.cpp isa/avx512_vnni.cpp)
target_compile_options(kernels-isa PRIVATE -mavx2 -mfma -mf16c -ffp-contract=fast -fno-strict-aliasing)
target_link_libraries(kernels-isa PRIVATE ggml OpenMP::OpenMP_CXX)
set_source_files_properties(isa/avx_vnni.cpp PROPERTIES COMPILE_OPTIONS -mavxvnni)
set_source_files_properties(isa/avx512_vnni.cpp PROPERTIES COMPILE_OPTIONS
                            "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni")

target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels-isa>)
target_compile_definitions(kernels PRIVATE LLAMALOOP_X86_KERNELS)
target_link_libraries(kernels PRIVATE OpenMP::OpenMP_CXX)
