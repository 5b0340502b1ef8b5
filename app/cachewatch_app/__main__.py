from cachewatch_app.main import main

main()
