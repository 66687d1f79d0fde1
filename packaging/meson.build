# What other builds need to find an installed bnorm.
install_headers(headers)
static_needs = (with_sleef ? ['-lsleef'] : []) + (libm.found() ? ['-lm'] : [])

# Meson lists a static library's needs by itself, but not those of one beside a shared library.
import('pkgconfig').generate(bnorm, description: 'Batch normalization for CPUs',
  libraries_private: kind == 'both' ? static_needs : [])

prefix = get_option('prefix')
linker_names = {'windows': 'libbnorm.dll.a', 'darwin': 'libbnorm.dylib'}
cmake_values = {
  'VERSION': meson.project_version(),
  'SOVERSION': soversion,
  'LIBDIR': prefix / get_option('libdir'),
  'INCLUDEDIR': prefix / get_option('includedir'),
  'SHARED': linker_names.get(host_machine.system(), 'libbnorm.so'),
  'STATIC_NEEDS': ';'.join(static_needs),
}
foreach name : ['bnorm-config.cmake', 'bnorm-config-version.cmake']
  configure_file(input: name + '.in', output: name, format: 'cmake@', configuration: cmake_values,
    install_dir: get_option('libdir') / 'cmake/bnorm')
endforeach
