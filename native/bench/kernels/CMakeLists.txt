if(NOT TARGET kernels-random-model)
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(kernel-bench main.cpp runner.cpp machine.cpp)
target_link_libraries(kernel-bench PRIVATE kernels kernels-random-model OpenMP::OpenMP_CXX)
