# The addon, and beside it every library that it loads, so that the folder can be moved.

file(GLOB addon_sources CONFIGURE_DEPENDS native/addon/*.cpp)
add_library(addon SHARED ${addon_sources} ${CMAKE_JS_SRC})
target_include_directories(addon SYSTEM PRIVATE ${CMAKE_JS_INC})
target_compile_definitions(addon PRIVATE NAPI_VERSION=9 NAPI_CPP_EXCEPTIONS NODE_ADDON_API_CPP_EXCEPTIONS_ALL
                                         NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS)
target_link_libraries(addon PRIVATE engine ${CMAKE_JS_LIB})
set_target_properties(addon PROPERTIES
  OUTPUT_NAME llamaloop PREFIX "" SUFFIX ".node"
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # A worker thread that ends must not unload code that ggml's registry and thread pool still point to.
  target_link_options(addon PRIVATE -Wl,--gc-sections -Wl,--exclude-libs,ALL -Wl,-z,nodelete)
endif()
if(MSVC AND CMAKE_JS_NODELIB_DEF AND CMAKE_JS_NODELIB_TARGET)
  execute_process(COMMAND ${CMAKE_AR} /def:${CMAKE_JS_NODELIB_DEF} /out:${CMAKE_JS_NODELIB_TARGET}
                          ${CMAKE_STATIC_LINKER_FLAGS})
endif()

set(output "${CMAKE_BINARY_DIR}/${CMAKE_BUILD_TYPE}")
if(NOT DEPS_DIR STREQUAL COPIED_DEPS_DIR)
  file(GLOB stale "${output}/*ggml*" "${output}/libllama*" "${output}/llama.dll")
  file(REMOVE ${stale} "${output}/llamaloop.node")
  set(COPIED_DEPS_DIR "${DEPS_DIR}" CACHE INTERNAL "")
endif()
file(COPY "${DEPS_DIR}/runtime/" DESTINATION "${output}")
