add_subdirectory(kernels)

add_executable(bare-decode bare_decode.cpp)
target_link_libraries(bare-decode PRIVATE engine)

add_custom_target(native-bench DEPENDS bare-decode $<TARGET_NAME_IF_EXISTS:kernel-bench>)
