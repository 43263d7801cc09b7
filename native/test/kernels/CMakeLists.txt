if(NOT TARGET kernels-isa)
  return()
endif()
find_package(GTest REQUIRED)

# The VNNI tables once more, over stand-ins for their intrinsics, so that any AVX2 machine tests them.
set(isa "${CMAKE_CURRENT_SOURCE_DIR}/../../kernels/isa")
add_library(kernels-emulated OBJECT "${isa}/avx_vnni.cpp" "${isa}/avx512_vnni.cpp")
target_compile_options(kernels-emulated PRIVATE -O1 -mavx2 -mfma -mf16c -fno-strict-aliasing -Wno-psabi
                       -include "${CMAKE_CURRENT_SOURCE_DIR}/stand_ins.h")
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(kernels-emulated PRIVATE ggml OpenMP::OpenMP_CXX)

add_library(kernels-random-model STATIC random_model.cpp)
target_include_directories(kernels-random-model PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(kernels-random-model PUBLIC kernels)

add_executable(kernel-test product_test.cpp attention_test.cpp layers_test.cpp model_test.cpp pages_test.cpp harness.cpp)
target_compile_options(kernel-test PRIVATE -O1)
target_link_libraries(kernel-test PRIVATE kernels kernels-emulated kernels-random-model GTest::gtest_main)
add_test(NAME kernels COMMAND kernel-test)

# A weak symbol in an instruction set's object could replace the portable copy of the same function.
add_test(NAME kernels-keep-their-code-private
         COMMAND "${CMAKE_NM}" --defined-only $<TARGET_OBJECTS:kernels-isa> COMMAND_EXPAND_LISTS)
set_tests_properties(kernels-keep-their-code-private PROPERTIES PASS_REGULAR_EXPRESSION "attend_avx2"
                     FAIL_REGULAR_EXPRESSION " W _Z|_GLOBAL__sub_I")
