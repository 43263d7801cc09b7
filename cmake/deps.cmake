# Builds llama.cpp, llguidance and the image decoders with cargo, once for each configuration, into a cache that
# checkouts share. Defines the targets `llama`, `ggml` and `llguidance`, and DEPS_DIR.

set(crate "${CMAKE_CURRENT_LIST_DIR}/../native/deps")
set(crate_files "${crate}/Cargo.toml" "${crate}/Cargo.lock" "${crate}/src/lib.rs")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${crate_files})

set(features "")
if(NOT APPLE)
  list(APPEND features openmp)
endif()
# macOS builds always have Metal, so it is not a feature.
if(LLAMALOOP_GPU MATCHES "^(cuda|vulkan)$")
  list(APPEND features ${LLAMALOOP_GPU})
endif()
list(JOIN features "," features)

# GGML_* and CMAKE_* variables reach only llama.cpp's first configuration, so they are in the key.
execute_process(COMMAND "${CMAKE_COMMAND}" -E environment OUTPUT_VARIABLE environment)
string(REGEX MATCHALL "\n(GGML_|CMAKE_CUDA_)[^\n]*" settings "\n${environment}")
list(SORT settings)
foreach(file IN LISTS crate_files)
  file(SHA256 "${file}" digest)
  list(APPEND settings "${digest}")
endforeach()
# Headers of llama.cpp's that its build does not install.
set(private_headers ggml/src/ggml-backend-impl.h ggml/src/ggml-common.h src/llama-ext.h
                    vendor/hash/xxhash/xxhash.h)
string(SHA256 key "${CMAKE_SYSTEM_NAME} ${CMAKE_SYSTEM_PROCESSOR} ${features} ${settings} ${private_headers}")
string(SUBSTRING "${key}" 0 16 key)
set(DEPS_DIR "${LLAMALOOP_BUILD_CACHE}/${key}")

function(build_dependencies)
  set(target "${DEPS_DIR}.cargo")
  set(staging "${DEPS_DIR}.partial")
  set(cargo_options --locked --manifest-path "${crate}/Cargo.toml" "--features=${features}")

  # An interrupted llama.cpp build leaves dangling library links that fail the next one.
  file(GLOB leftovers LIST_DIRECTORIES true "${target}/release/build/llama-cpp-sys-2-*"
       "${target}/release/*llama*" "${target}/release/*ggml*"
       "${target}/release/*/libllama*" "${target}/release/*/libggml*")
  file(REMOVE_RECURSE "${staging}" ${leftovers})

  message(STATUS "Building llama.cpp and llguidance into ${DEPS_DIR}; this takes minutes, once")
  execute_process(COMMAND cargo build --release --target-dir "${target}" ${cargo_options}
                  COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND cargo metadata --format-version 1 ${cargo_options}
                  OUTPUT_VARIABLE metadata COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "\"manifest_path\":\"([^\"]*llama-cpp-sys-2[^\"]*)Cargo.toml\"" _ "${metadata}")
  file(TO_CMAKE_PATH "${CMAKE_MATCH_1}" source)

  set(out "${target}/release/build/llama-cpp-sys-2-*/out")
  list(TRANSFORM private_headers PREPEND "${source}/llama.cpp/")
  file(GLOB headers "${out}/include/*.h" "${target}/release/llguidance.h" ${private_headers})
  file(GLOB libraries LIST_DIRECTORIES false "${out}/lib/*" "${out}/lib64/*"
       "${target}/release/${CMAKE_STATIC_LIBRARY_PREFIX}llamaloop_deps${CMAKE_STATIC_LIBRARY_SUFFIX}")
  file(GLOB loaded "${out}/backends/*" "${out}/bin/*.dll" "${out}/lib*/*.so.0" "${out}/lib/*.0.dylib")
  file(COPY ${headers} DESTINATION "${staging}/include")
  file(COPY ${libraries} DESTINATION "${staging}/lib")
  file(MAKE_DIRECTORY "${staging}/runtime")
  foreach(file IN LISTS loaded)
    get_filename_component(name "${file}" NAME)
    file(COPY_FILE "${file}" "${staging}/runtime/${name}") # follows links: packages cannot hold them
  endforeach()
  file(RENAME "${staging}" "${DEPS_DIR}")
  file(REMOVE_RECURSE "${target}")
endfunction()

file(LOCK "${DEPS_DIR}.lock")
if(NOT EXISTS "${DEPS_DIR}")
  build_dependencies()
endif()
file(LOCK "${DEPS_DIR}.lock" RELEASE)

function(import_dependency target)
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE "${DEPS_DIR}/include")
  foreach(name IN LISTS ARGN)
    find_library(path_${name} ${name} PATHS "${DEPS_DIR}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
    target_link_libraries(${target} INTERFACE "${path_${name}}")
  endforeach()
endfunction()

# GPU libraries are not linked: back ends load at run time, so a GPU build starts without a GPU.
import_dependency(ggml ggml ggml-base)
import_dependency(llama llama mtmd)
import_dependency(llguidance llamaloop_deps)
find_package(Threads REQUIRED)
target_link_libraries(llama INTERFACE ggml)
target_link_libraries(llguidance INTERFACE Threads::Threads ${CMAKE_DL_LIBS}
                      "$<$<PLATFORM_ID:Windows>:ws2_32;userenv;ntdll;bcrypt>")
