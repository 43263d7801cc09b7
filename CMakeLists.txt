# `npm run build` drives this through cmake-js. Plain CMake builds everything but the addon.
cmake_minimum_required(VERSION 3.21)
project(llamaloop LANGUAGES CXX)

set(LLAMALOOP_GPU "none" CACHE STRING "GPU back end to build: none, cuda, metal or vulkan")
set(LLAMALOOP_BUILD_CACHE "$ENV{HOME}/.llamaloop/build" CACHE PATH "Where compiled dependencies are kept")
set(LLAMALOOP_SANITIZE "" CACHE STRING "Sanitizers for our own code, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT MSVC)
  add_compile_options(-Wall -Wextra)
endif()
if(LLAMALOOP_SANITIZE)
  add_compile_options(-fsanitize=${LLAMALOOP_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${LLAMALOOP_SANITIZE})
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # llama.cpp's libraries have no run path of their own; only the older kind of path is inherited.
  add_link_options(-Wl,--disable-new-dtags)
endif()

include(cmake/deps.cmake)

add_subdirectory(native/kernels)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS native/engine/*.cpp native/import/*.cpp)
add_library(engine STATIC ${engine_sources})
target_include_directories(engine PUBLIC native)
target_link_libraries(engine PUBLIC llama llguidance kernels)

if(CMAKE_JS_VERSION)
  include(cmake/addon.cmake)
endif()

# Built only on request: `--target native-tests` or `--target native-bench`.
enable_testing()
add_compile_definitions(LLAMALOOP_RUNTIME_DIR="${DEPS_DIR}/runtime")
set(CMAKE_BUILD_RPATH "${DEPS_DIR}/runtime")
add_subdirectory(native/test EXCLUDE_FROM_ALL)
add_subdirectory(native/bench EXCLUDE_FROM_ALL)
