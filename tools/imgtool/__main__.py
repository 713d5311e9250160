from imgtool.commands import main

main()
