from distcl.cli import main

main()
