find_package(GTest QUIET)
if(NOT GTest_FOUND)
  return() # The product builds without it.
endif()
add_subdirectory(kernels)

add_library(tiny-model-writer STATIC tiny_model.cpp)
target_link_libraries(tiny-model-writer PUBLIC engine)
add_executable(tiny-model tiny_model_main.cpp)
target_link_libraries(tiny-model PRIVATE tiny-model-writer)
add_executable(split-model split_model_main.cpp)
target_link_libraries(split-model PRIVATE engine)

add_executable(engine-test cache_test.cpp disk_test.cpp draft_test.cpp free_cores_test.cpp image_test.cpp
                           policy_test.cpp stepper_test.cpp)
target_compile_definitions(engine-test PRIVATE IMAGES_DIR="${PROJECT_SOURCE_DIR}/test/fixtures/images")
target_compile_options(engine-test PRIVATE -O1)
target_link_libraries(engine-test PRIVATE tiny-model-writer GTest::gtest_main)
add_test(NAME engine COMMAND engine-test)

add_custom_target(native-tests DEPENDS engine-test tiny-model split-model $<TARGET_NAME_IF_EXISTS:kernel-test>)
